//! The generated API as it runs: its rows' histories, and the server in front of them.

use std::sync::Arc;
use std::time::Instant;

use levee::policy::coding::Coding;
use parking_lot::Mutex;

use super::site::{Quirk, Resource};
use crate::support::*;

/// A row going from one version to the next.
struct Change {
    made: Instant,
    /// When the gateway answered the write that made it.
    acknowledged: Option<Instant>,
}

pub struct World {
    pub resources: Vec<Resource>,
    /// By resource. Its version is the number of its changes.
    changes: Mutex<Vec<Vec<Change>>>,
}

impl World {
    pub fn generate(size: usize, random: &mut fastrand::Rng) -> Arc<Self> {
        Arc::new(Self {
            resources: (0..size).map(|number| Resource::generate(number, random)).collect(),
            changes: Mutex::new((0..size).map(|_| Vec::new()).collect()),
        })
    }

    /// Gives the version that has ended.
    pub fn change(&self, resource: &Resource) -> usize {
        let changes = &mut self.changes.lock()[resource.number];
        changes.push(Change { made: Instant::now(), acknowledged: None });
        changes.len() - 1
    }

    pub fn acknowledge(&self, resource: &Resource, ended: usize) {
        self.changes.lock()[resource.number][ended].acknowledged = Some(Instant::now());
    }

    /// The versions that a read which began at `began` may have been given. A write purges its own
    /// URL, and not that URL with a query.
    pub fn admissible(
        &self,
        resource: &Resource,
        began: Instant,
        has_query: bool,
    ) -> std::ops::RangeInclusive<usize> {
        let changes = &self.changes.lock()[resource.number];
        let is_binding = |change: &Change| {
            change.made + resource.allowed_age() < began
                || !has_query && change.acknowledged.is_some_and(|at| at < began)
        };
        changes.iter().rposition(is_binding).map_or(0, |ended| ended + 1)..=changes.len()
    }

    pub fn reply(&self, seen: &Seen) -> Reply {
        let resource =
            &self.resources[seen.target.split('/').nth(2).unwrap().parse::<usize>().unwrap()];
        let delay = (seen.number % 4) as u64;
        if seen.method == "PUT" {
            let status = if resource.quirk == Quirk::TimesOutAfterWrites { 504 } else { 200 };
            return Reply::status(status, self.change(resource)).slowly(delay);
        }
        let version = self.changes.lock()[resource.number].len();
        let answer = resource.answer(version, &seen.method, &seen.target, &seen.headers);
        let is_unchanged = answer.headers.contains(&("etag", seen.header("if-none-match").into()));
        let mut reply = Reply::status(if is_unchanged { 304 } else { answer.status }, &answer.body);
        for (name, value) in &answer.headers {
            reply = reply.header(name, value);
        }
        let serial = format!("n={}", seen.number);
        match resource.quirk {
            _ if answer.status != 200 => reply,
            Quirk::GivesToken => reply.header("x-auth-token", &serial),
            Quirk::GivesCookie => reply.header("set-cookie", &serial),
            Quirk::GivesRequestId => reply.header("x-correlation-id", &serial),
            Quirk::Compresses if seen.header("accept-encoding").contains("gzip") => reply
                .header("content-encoding", "gzip")
                .bytes(Coding::Gzip.encode(answer.body.as_bytes()).unwrap()),
            _ => reply,
        }
        .slowly(delay)
    }
}
