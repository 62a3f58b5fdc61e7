//! What nodes push to each other through Redis's channels. Any signal may be lost.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use fred::prelude::PubsubInterface;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, watch};

use super::Redis;
use super::rates::Tallies;
use crate::model::packed;

/// Read by other releases during an upgrade: add variants only at the end.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Signal {
    /// From a node to itself, to prove that both of its connections work.
    Echo,
    LeaseEnded(u64),
    LogGrew,
    /// `node` has applied the records with these links.
    Applied {
        node: u64,
        links: Vec<u64>,
    },
    QuotaUsed {
        name: String,
        period: i64,
        used: u64,
    },
}

impl Signal {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

type Mailboxes = Mutex<HashMap<u64, Vec<mpsc::UnboundedSender<u64>>>>;

pub(super) struct Signals {
    pub node: u64,
    pub fleet_channel: Bytes,
    prefix: String,
    log_grew: Notify,
    failure: watch::Sender<Option<String>>,
    /// By lease or by record link. Both are random, so they share one table.
    mailboxes: Arc<Mailboxes>,
}

impl Signals {
    pub fn new(namespace: &str, database: u8, node: u64) -> Self {
        // Channels, unlike keys, are shared by all of a server's databases.
        let prefix = format!("{namespace}:{database}");
        Self {
            node,
            fleet_channel: format!("{prefix}:fleet").into(),
            prefix,
            log_grew: Notify::new(),
            failure: watch::Sender::new(None),
            mailboxes: Arc::default(),
        }
    }

    fn channel(&self, node: Option<u64>) -> String {
        match node {
            Some(node) => format!("{}:node:{node:016x}", self.prefix),
            None => String::from_utf8_lossy(&self.fleet_channel).into_owned(),
        }
    }

    pub fn channels(&self) -> [String; 2] {
        [self.channel(None), self.channel(Some(self.node))]
    }

    pub fn nudge_follower(&self) {
        self.log_grew.notify_one();
    }

    pub fn connection_failed(&self, cause: String) {
        self.failure.send_replace(Some(cause));
    }

    pub fn deliver(&self, signal: Signal, tallies: &Tallies) {
        let post = |address: u64, message: u64| {
            for mailbox in self.mailboxes.lock().get(&address).into_iter().flatten() {
                let _ = mailbox.send(message);
            }
        };
        match signal {
            Signal::Echo => {}
            Signal::LeaseEnded(lease) => post(lease, 0),
            Signal::LogGrew => self.nudge_follower(),
            Signal::Applied { node, links } => links.into_iter().for_each(|link| post(link, node)),
            Signal::QuotaUsed { name, period, used } => tallies.hear(&name, period, used),
        }
    }
}

/// Receives the signals about one lease or record until it is dropped.
pub struct Mailbox {
    address: u64,
    messages: mpsc::UnboundedReceiver<u64>,
    table: Arc<Mailboxes>,
}

impl Mailbox {
    /// For a record, the node that applied it.
    pub async fn next(&mut self) -> u64 {
        self.messages.recv().await.expect("the table holds the sender")
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.messages.close();
        let mut table = self.table.lock();
        let Some(mailboxes) = table.get_mut(&self.address) else { return };
        mailboxes.retain(|mailbox| !mailbox.is_closed());
        if mailboxes.is_empty() {
            table.remove(&self.address);
        }
    }
}

impl Redis {
    pub fn mailbox(&self, address: u64) -> Mailbox {
        let (sender, messages) = mpsc::unbounded_channel();
        let table = self.signals.mailboxes.clone();
        table.lock().entry(address).or_default().push(sender);
        Mailbox { address, messages, table }
    }

    /// Returns when the log has grown, or the follower has another reason to look at it.
    pub async fn log_changed(&self) {
        self.signals.log_grew.notified().await;
    }

    pub fn nudge_follower(&self) {
        self.signals.nudge_follower();
    }

    /// Returns once an attempt to connect has failed, with its cause.
    pub async fn first_failure(&self) -> String {
        let mut failure = self.signals.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.map(|cause| cause.clone());
        cause.ok().flatten().unwrap_or_default()
    }

    /// Tells `sender` that this node has applied its records.
    pub fn acknowledge(&self, sender: u64, links: Vec<u64>) {
        let applied = Signal::Applied { node: self.signals.node, links };
        if sender == self.signals.node {
            self.signals.deliver(applied, &Tallies::default());
        } else {
            self.signal(Some(sender), &applied);
        }
    }

    /// Sends to one node or to all, without waiting.
    pub(super) fn signal(&self, node: Option<u64>, signal: &Signal) {
        let Some(client) = self.pipe.client.load_full() else { return };
        let (channel, message) = (self.signals.channel(node), Bytes::from(packed(signal)));
        tokio::spawn(async move { client.publish::<(), _, _>(channel, message).await });
    }
}
