//! The addresses by which reqwest knows an origin's members.
//!
//! For each call reqwest prints its URL, parses it again and hashes its host several times. With a
//! name of two letters, that takes a fraction of the time. The origin sees only `Host`.

use std::sync::Arc;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

/// A copy of an address keeps this much room, so that most paths fit without growing it.
const ROOM: usize = 120;

#[derive(Clone)]
pub struct Aliases(Arc<[Url]>);

impl Aliases {
    pub fn new(members: &[Url]) -> Self {
        Self(members.into())
    }

    /// For each member, a URL whose path and query are still to be set.
    pub fn blanks(&self) -> Vec<Url> {
        let blank = |(index, member): (usize, &Url)| {
            // TLS checks the name.
            let alias =
                format!("http://_{index}").parse().ok().filter(|_| member.scheme() == "http");
            let mut blank: Url = alias.unwrap_or_else(|| member.clone());
            blank.set_path(&"_".repeat(ROOM));
            blank
        };
        self.0.iter().enumerate().map(blank).collect()
    }

    /// The port of a name that is no alias is its URL's, which reqwest fills in.
    fn host_and_port(&self, name: &str) -> (String, u16) {
        let member =
            name.strip_prefix('_').and_then(|index| self.0.get(index.parse::<usize>().ok()?));
        match member.and_then(|member| member.host().zip(member.port_or_known_default())) {
            Some((Host::Ipv6(address), port)) => (address.to_string(), port),
            Some((host, port)) => (host.to_string(), port),
            None => (name.into(), 0),
        }
    }
}

impl Resolve for Aliases {
    fn resolve(&self, name: Name) -> Resolving {
        let found = tokio::net::lookup_host(self.host_and_port(name.as_str()));
        Box::pin(async { Ok(Box::new(found.await?) as Addrs) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_blank_leads_to_its_own_member() {
        let members = ["http://api.internal/v1", "http://[::1]:81", "https://api.example:8443"];
        let aliases = Aliases::new(&members.map(|member| member.parse().unwrap()));
        let blanks = aliases.blanks();
        let reached = blanks.iter().map(|blank| aliases.host_and_port(blank.host_str().unwrap()));
        let expected = [("api.internal", 80), ("::1", 81), ("api.example", 0)];
        assert!(reached.eq(expected.map(|(host, port)| (host.into(), port))));
        assert_eq!((blanks[1].port(), blanks[2].port()), (None, Some(8443)));
    }
}
