//! The addresses by which reqwest knows an origin's members.
//!
//! For each call reqwest prints its URL, parses it again and hashes its host several times. With a
//! name of two letters, that takes a fraction of the time. The origin sees only `Host`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio_util::task::AbortOnDropHandle;
use url::{Host, Url};

/// A copy of a blank keeps this much room, so that most paths fit without growing it.
const ROOM: usize = 120;

#[derive(Clone)]
pub struct Aliases {
    members: Arc<[Url]>,
    blanks: Arc<[Url]>,
}

impl Aliases {
    pub fn new(members: &[Url]) -> Self {
        let blank = |(index, member): (usize, &Url)| {
            // TLS checks the name.
            let alias =
                format!("http://_{index}").parse().ok().filter(|_| member.scheme() == "http");
            let mut blank: Url = alias.unwrap_or_else(|| member.clone());
            blank.set_path(&"_".repeat(ROOM));
            blank
        };
        Self { members: members.into(), blanks: members.iter().enumerate().map(blank).collect() }
    }

    /// A URL of `member` whose path and query are still to be set.
    pub fn blank(&self, member: usize) -> Url {
        self.blanks[member].clone()
    }

    /// The port of a name that is no alias is its URL's, which reqwest fills in.
    fn host_and_port(&self, name: &str) -> (Host, u16) {
        let index = name.strip_prefix('_').and_then(|index| index.parse::<usize>().ok());
        let member = index.and_then(|index| self.members.get(index));
        let known =
            member.and_then(|url| Some((url.host()?.to_owned(), url.port_or_known_default()?)));
        known.unwrap_or_else(|| (Host::Domain(name.into()), 0))
    }
}

impl Resolve for Aliases {
    fn resolve(&self, name: Name) -> Resolving {
        let (host, port) = self.host_and_port(name.as_str());
        Box::pin(async move {
            let found: Vec<SocketAddr> = match host {
                Host::Ipv4(address) => vec![(address, port).into()],
                Host::Ipv6(address) => vec![(address, port).into()],
                Host::Domain(name) => {
                    let look_up =
                        tokio::task::spawn_blocking(move || (name, port).to_socket_addrs());
                    AbortOnDropHandle::new(look_up).await??.collect()
                }
            };
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_blank_leads_to_its_own_member() {
        let members = ["http://api.internal/v1", "http://[::1]:81", "https://api.example:8443"];
        let aliases = Aliases::new(&members.map(|member| member.parse().unwrap()));
        let reached = [0, 1, 2].map(|member| {
            let blank = aliases.blank(member);
            let (host, port) = aliases.host_and_port(blank.host_str().unwrap());
            format!("{host}:{}", blank.port().unwrap_or(port))
        });
        assert_eq!(reached, ["api.internal:80", "[::1]:81", "api.example:8443"]);
    }
}
