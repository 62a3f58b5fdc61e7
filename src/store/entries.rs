//! L2: entries, and the leases that let one node at a time fetch each.
//!
//! All of a URL's keys share a slot, and with it a generation that a purge ends.

use std::time::Duration;

use bytes::Bytes;

use super::redis::Patience::{Brief, Patient};
use super::script::{self, Argument, Arguments, Id, args};
use super::signals::Signal;
use super::{Redis, StoreError, random};
use crate::model::time::{self, Millis};
use crate::model::{Variant, Vary, packed};

/// Where one variant of one key lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub slot: u64,
    pub digest: u128,
    pub variant: Variant,
}

impl Address {
    /// One name for the key and the variant together.
    pub fn name(&self) -> u128 {
        self.digest ^ self.variant.0
    }

    /// Names the lease, for its mailbox.
    pub fn lease_id(&self) -> u64 {
        self.name() as u64
    }
}

/// One try at reading an entry or leasing it.
pub struct Attempt<'a> {
    /// The headers that `variant` was worked out from. Nothing, to disregard what Redis holds.
    pub vary: Option<&'a Vary>,
    /// The id of an entry that the caller has read and cannot use. Redis does not send it again.
    pub seen: Option<u64>,
    /// A lease holder whose fetch began before a purge, and whose lease the caller may take.
    pub steal: Option<u64>,
    /// What other nodes read while the caller holds the lease. Without it, no lease is taken.
    pub claim: Option<&'a [u8]>,
    /// The largest body that the caller has room for.
    pub max_size: usize,
}

pub enum Acquired {
    /// The key's responses are chosen by other headers than the caller thought.
    Varies(Option<Vary>),
    Found(Stored),
    /// There is an entry, and its body is larger than `max_size`.
    Large {
        id: u64,
        size: usize,
    },
    Held {
        holder: u64,
        left: Millis,
        claim: Bytes,
    },
    Granted(Lease),
    /// There is nothing, and the caller was only looking.
    Vacant,
}

pub struct Stored {
    pub id: u64,
    /// Time since its response arrived, on Redis's clock.
    pub resident: Millis,
    pub softly_purged: bool,
    pub envelope: Bytes,
}

#[derive(Clone)]
pub struct Lease {
    /// Also the id of the entry that it commits.
    pub token: u64,
    address: Address,
    keys: [Bytes; 3],
    generation: [u8; 16],
}

pub struct Commit<'a> {
    pub vary: &'a Vary,
    pub variant: Variant,
    pub envelope: Vec<u8>,
    /// Of the body, once it is unpacked.
    pub size: usize,
    pub keep: Millis,
    pub resident: Millis,
    pub max_variants: usize,
}

impl Argument for Variant {
    fn write(self, arguments: &mut Arguments) {
        let bytes = self.0.to_be_bytes();
        Argument::write(if self.0 == 0 { &[] } else { &bytes[..] }, arguments);
    }
}

impl Redis {
    /// The keys of the URL's generation, of the entry and of its lease, made in one buffer.
    fn keys_at(&self, address: Address, lease: u128) -> [Bytes; 3] {
        let namespace = self.settings.namespace.as_bytes();
        let mut buffer = Vec::with_capacity(3 * (namespace.len() + 54));
        let slot = const_hex::Buffer::<8>::new().const_format(&address.slot.to_be_bytes());
        let ends = [(b'g', None), (b'e', Some(address.digest)), (b'l', Some(lease))].map(
            |(kind, name)| {
                buffer.extend_from_slice(namespace);
                buffer.extend_from_slice(b":{");
                buffer.extend_from_slice(slot.as_bytes());
                buffer.extend_from_slice(&[b'}', b':', kind]);
                if let Some(name) = name {
                    buffer.extend_from_slice(
                        const_hex::Buffer::<16>::new().format(&name.to_be_bytes()).as_bytes(),
                    );
                }
                buffer.len()
            },
        );
        let all = Bytes::from(buffer);
        [all.slice(..ends[0]), all.slice(ends[0]..ends[1]), all.slice(ends[1]..)]
    }

    /// A lease that has not been granted yet. Releasing it is harmless either way.
    pub fn lease_for(&self, address: Address) -> Lease {
        Lease {
            token: random(),
            address,
            keys: self.keys_at(address, address.name()),
            generation: [0; 16],
        }
    }

    /// The same under a name of its own: it allows a commit, and nobody waits for it.
    pub fn private_lease_for(&self, address: Address) -> Lease {
        let token = random();
        let keys = self.keys_at(address, address.name() ^ u128::from(token));
        Lease { token, address, keys, generation: [0; 16] }
    }

    pub async fn acquire(
        &self,
        lease: &Lease,
        attempt: Attempt<'_>,
    ) -> Result<Acquired, StoreError> {
        let arguments = args![
            attempt.vary.map_or("*".into(), Vary::to_text),
            lease.address.variant,
            attempt.seen.map(Id),
            Id(lease.token),
            attempt.steal.map(Id),
            attempt.claim.unwrap_or_default(),
            attempt.claim.map_or(0, |_| time::millis(self.settings.lease)),
            &(u128::from(random()) << 64).to_be_bytes()[..],
            attempt.max_size,
        ];
        let mut reply = self.run(&script::ACQUIRE, &lease.keys, arguments, Brief).await?;
        Ok(match reply.number()? {
            1 => Acquired::Varies(str::from_utf8(&reply.bytes()?).ok().and_then(Vary::from_text)),
            2 => Acquired::Found(Stored {
                id: reply.id()?,
                resident: reply.number()?.clamp(0, 1 << 48),
                softly_purged: reply.flag()?,
                envelope: reply.bytes()?,
            }),
            3 => {
                Acquired::Held { holder: reply.id()?, left: reply.number()?, claim: reply.bytes()? }
            }
            4 => {
                let generation = reply.bytes()?[..].try_into().map_err(|_| StoreError::Garbled)?;
                Acquired::Granted(Lease { generation, ..lease.clone() })
            }
            6 => Acquired::Large { id: reply.id()?, size: reply.number()? as usize },
            _ => Acquired::Vacant,
        })
    }

    /// Renews `lease` for as long as it is polled.
    pub async fn keep_renewing(&self, lease: &Lease) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(self.settings.lease / 4).await;
            let arguments = args![Id(lease.token), time::millis(self.settings.lease)];
            let _ = self.run(&script::RENEW, &lease.keys, arguments, Brief).await;
        }
    }

    /// `room` is for the arguments that will follow.
    fn wake_arguments(&self, lease: &Lease, room: usize) -> Arguments {
        let wake = packed(&Signal::LeaseEnded(lease.address.lease_id()));
        Arguments::with_capacity(256 + room)
            .with(Id(lease.token))
            .with(&self.signals.fleet_channel)
            .with(wake)
    }

    pub async fn commit(&self, lease: &Lease, commit: Commit<'_>) -> Result<(), StoreError> {
        let arguments = (self.wake_arguments(lease, commit.envelope.len()))
            .with(&lease.generation[..])
            .with(commit.vary.to_text())
            .with(commit.variant)
            .with(commit.keep.max(1))
            .with(commit.resident)
            .with(commit.max_variants)
            .with(&(commit.size as u32).to_be_bytes()[..])
            .with(commit.envelope);
        self.run(&script::COMMIT, &lease.keys, arguments, Patient).await.map(drop)
    }

    /// `note` takes the lease's place for a while. `displace` also removes the entry.
    pub async fn release(
        &self,
        lease: &Lease,
        note: Option<(Vec<u8>, Duration)>,
        displace: bool,
    ) -> Result<(), StoreError> {
        let (note, kept) = note.unwrap_or_default();
        let arguments = self.wake_arguments(lease, 0).with(args![
            note,
            time::millis(kept),
            lease.address.variant,
            displace
        ]);
        self.run(&script::RELEASE, &lease.keys, arguments, Patient).await.map(drop)
    }

    /// Purges everything that Redis holds for one URL, and voids the commits of running fetches.
    pub async fn end_generation(&self, slot: u64, soft: bool) -> Result<(), StoreError> {
        let arguments = args![soft.then(|| Id(random()))];
        let keys = self.keys_at(Address { slot, digest: 0, variant: Variant::default() }, 0);
        self.run(&script::END_GENERATION, &keys[..1], arguments, Patient).await.map(drop)
    }
}
