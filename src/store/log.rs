//! The fleet's ordered log and its list of members.

use bytes::Bytes;

use super::redis::FleetKeys;
use super::redis::Patience::Patient;
use super::script::{self, Id, Reply, args};
use super::signals::Signal;
use super::{Redis, SCHEMA, StoreError, random};
use crate::model::time::Millis;
use crate::model::{Event, Stamp, Target, packed};

const FORMAT: u8 = 1;
/// About how many events the log holds. A node that falls further behind empties its L1.
const KEPT_EVENTS: u64 = 100_000;
const RECORDS_PER_READ: u64 = 1000;

/// The last record that a node has applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub stamp: Stamp,
    /// Random for each record, so that a log which was rewound and has grown again shows it.
    pub link: u64,
}

pub struct Record {
    pub cursor: Cursor,
    pub sender: u64,
    /// The position of the last purge before this record that was not of a single URL.
    pub wide_before: u64,
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub id: u64,
    /// Time since its last heartbeat. Nothing if it has left for good.
    pub silent_for: Option<Millis>,
}

pub struct Followed {
    pub redis_time: Millis,
    pub members: Vec<Member>,
    /// Whether `records` follow the cursor. If not, they start at the oldest that the log has.
    pub continues: bool,
    pub head: u64,
    pub records: Vec<Record>,
}

fn header(epoch: u64, link: u64, sender: u64) -> Vec<u8> {
    [epoch, link, sender].map(u64::to_be_bytes).concat()
}

fn encode_events(events: &[Event]) -> Vec<u8> {
    packed(&(FORMAT, events))
}

/// A record that cannot be read may have purged anything.
fn decode_events(bytes: &[u8]) -> Vec<Event> {
    let events = match bytes {
        [] => Some(Vec::new()),
        [FORMAT, rest @ ..] => postcard::from_bytes(rest).ok(),
        _ => None,
    };
    events
        .unwrap_or(vec![Event::Purge { target: Target::everything(), soft: false }, Event::Changed])
}

/// `COUNT` words from the start of `bytes`, and the rest.
fn words<const COUNT: usize>(bytes: &[u8]) -> Result<([u64; COUNT], &[u8]), StoreError> {
    let first: &[[u8; 8]; COUNT] = bytes.as_chunks().0.first_chunk().ok_or(StoreError::Garbled)?;
    Ok((first.map(u64::from_be_bytes), &bytes[8 * COUNT..]))
}

fn read_members(reply: &mut Reply, now: Millis) -> Result<Vec<Member>, StoreError> {
    let member = |bytes| {
        let ([id, seen], _) = words(bytes)?;
        let seen = f64::from_bits(seen) as Millis;
        Ok(Member { id, silent_for: (seen > 0).then(|| (now - seen).max(0)) })
    };
    reply.bytes()?.chunks(16).map(member).collect()
}

fn read_record(bytes: &[u8]) -> Result<Record, StoreError> {
    let ([position, wide_before, epoch, link, sender], events) = words(bytes)?;
    let [position, wide_before] = [position, wide_before].map(|bits| f64::from_bits(bits) as u64);
    let cursor = Cursor { stamp: Stamp { epoch, position }, link };
    Ok(Record { cursor, sender, wide_before, events: decode_events(events) })
}

impl Redis {
    /// Sends this node's heartbeat, and reads on from `cursor`. Silent members are listed for
    /// `remembered` milliseconds.
    pub async fn follow(&self, cursor: Cursor, remembered: Millis) -> Result<Followed, StoreError> {
        let FleetKeys { log, nodes, schema } = &self.fleet_keys;
        let keys = [log, nodes, schema].map(Bytes::clone);
        let call = || {
            let arguments = args![
                SCHEMA,
                Id(self.signals.node),
                Id(cursor.stamp.epoch),
                cursor.stamp.position,
                Id(cursor.link),
                header(random(), random(), 0),
                remembered,
                RECORDS_PER_READ,
            ];
            self.run(&script::FOLLOW, &keys, arguments, Patient)
        };
        let mut reply = call().await?;
        if reply.number()? != SCHEMA {
            self.migrate().await?;
            reply = call().await?;
            reply.number()?;
        }
        let redis_time = reply.number()?;
        let members = read_members(&mut reply, redis_time)?;
        let (continues, head) = (reply.flag()?, reply.number()? as u64);
        let (mut listed, mut records) = (reply.list()?, Vec::new());
        while !listed.is_empty() {
            records.push(read_record(&listed.bytes()?)?);
        }
        Ok(Followed { redis_time, members, continues, head, records })
    }

    /// Adds `events` under `link`, and gives the members that must acknowledge them. Gives nothing
    /// if the log is no longer the one that `known` came from.
    pub async fn append(
        &self,
        known: Stamp,
        link: u64,
        events: &[Event],
    ) -> Result<Option<Vec<Member>>, StoreError> {
        let is_wide = |event: &Event| matches!(event, Event::Purge { target: Target::Wide(_), .. });
        let arguments = args![
            header(known.epoch, link, self.signals.node),
            known.position,
            encode_events(events),
            events.len(),
            events.iter().any(is_wide),
            KEPT_EVENTS,
            &self.signals.fleet_channel,
            packed(&Signal::LogGrew),
        ];
        let keys = [&self.fleet_keys.log, &self.fleet_keys.nodes].map(Bytes::clone);
        let mut reply = self.run(&script::APPEND, &keys, arguments, Patient).await?;
        if reply.is_empty() {
            return Ok(None);
        }
        let now = reply.number()?;
        read_members(&mut reply, now).map(Some)
    }

    pub async fn leave(&self) -> Result<(), StoreError> {
        let keys = std::slice::from_ref(&self.fleet_keys.nodes);
        self.run(&script::LEAVE, keys, args![Id(self.signals.node)], Patient).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_record_purges_everything() {
        let events = [Event::Purge { target: Target::tag(b"a"), soft: true }];
        let mut bytes = encode_events(&events);
        assert_eq!(decode_events(&bytes), events);
        bytes[0] = FORMAT + 1;
        let everything = Event::Purge { target: Target::everything(), soft: false };
        assert_eq!(decode_events(&bytes)[0], everything);
    }
}
