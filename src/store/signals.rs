//! What nodes push to each other through Redis's channels. Any signal may be lost.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, watch};

use super::tallies::Tallies;

/// Read by other releases during an upgrade: add variants only at the end.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Signal {
    /// From a node to itself, to prove that both of its connections work.
    Echo,
    LeaseEnded(u64),
    LogGrew,
    /// Holds the number of 0.1.0's acknowledgement. That release names purges differently, so
    /// neither may count the other's.
    Retired,
    QuotaUsed {
        name: String,
        period: i64,
        used: u64,
    },
    /// A node has applied the records with these links.
    Applied {
        by: Acknowledgement,
        links: Vec<u64>,
    },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Acknowledgement {
    pub node: u64,
    /// A digest of the settings by which the node reads purges.
    pub purge_rules: u64,
}

impl Signal {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

type Mailboxes = Mutex<HashMap<u64, Vec<mpsc::UnboundedSender<Acknowledgement>>>>;

pub(super) struct Signals {
    pub node: u64,
    pub fleet_channel: Bytes,
    prefix: String,
    pub log_grew: Notify,
    pub failure: watch::Sender<Option<String>>,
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

    pub fn channel(&self, node: Option<u64>) -> String {
        match node {
            Some(node) => format!("{}:node:{node:016x}", self.prefix),
            None => String::from_utf8_lossy(&self.fleet_channel).into_owned(),
        }
    }

    pub fn channels(&self) -> [String; 2] {
        [self.channel(None), self.channel(Some(self.node))]
    }

    pub fn mailbox(&self, address: u64) -> Mailbox {
        let (sender, messages) = mpsc::unbounded_channel();
        self.mailboxes.lock().entry(address).or_default().push(sender);
        Mailbox { address, messages, table: self.mailboxes.clone() }
    }

    pub fn nudge_follower(&self) {
        self.log_grew.notify_one();
    }

    pub fn connection_failed(&self, cause: String) {
        self.failure.send_replace(Some(cause));
    }

    pub fn deliver(&self, signal: Signal, tallies: &Tallies) {
        let post = |address: u64, message: Acknowledgement| {
            for mailbox in self.mailboxes.lock().get(&address).into_iter().flatten() {
                let _ = mailbox.send(message);
            }
        };
        match signal {
            Signal::Echo | Signal::Retired => {}
            Signal::LeaseEnded(lease) => post(lease, Acknowledgement::default()),
            Signal::LogGrew => self.nudge_follower(),
            Signal::Applied { by, links } => links.into_iter().for_each(|link| post(link, by)),
            Signal::QuotaUsed { name, period, used } => tallies.hear(&name, period, used),
        }
    }
}

/// Receives the signals about one lease or record until it is dropped.
pub struct Mailbox {
    address: u64,
    messages: mpsc::UnboundedReceiver<Acknowledgement>,
    table: Arc<Mailboxes>,
}

impl Mailbox {
    /// For a record, the node that applied it.
    pub async fn next(&mut self) -> Acknowledgement {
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
