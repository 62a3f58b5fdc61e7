//! Keeping Redis connected: one client for commands, one for signals, and a watchdog.
//!
//! fred reconnects the first by itself. But its task can end, a frozen server never looks dead to
//! it under steady traffic, and it does not resubscribe. In each case both clients are built anew.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fred::error::Error;
use fred::prelude::{Client, ClientLike, EventInterface, PubsubInterface};
use fred::types::config::{
    Config, ConnectionConfig, PerformanceConfig, ReconnectPolicy, ServerConfig, TcpConfig,
};
use tokio::sync::broadcast::error::RecvError;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Redis;
use super::signals::Signal;
use super::tallies::Tallies;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const WATCHDOG_TICK: Duration = Duration::from_millis(500);
/// Counted in ticks and not in time, so that a pause of this process is not blamed on Redis.
const BAD_TICKS_TO_REBUILD: u32 = 4;
const SIGNAL_BACKLOG: usize = 4096;

struct RedisClient {
    client: Client,
    task: AbortOnDropHandle<Result<(), Error>>,
}

impl RedisClient {
    async fn open(server: &Config, policy: Option<ReconnectPolicy>) -> Result<Self, Error> {
        let performance = PerformanceConfig {
            default_command_timeout: CONNECT_TIMEOUT,
            broadcast_channel_capacity: SIGNAL_BACKLOG,
            ..Default::default()
        };
        let connection = ConnectionConfig {
            connection_timeout: CONNECT_TIMEOUT,
            internal_command_timeout: CONNECT_TIMEOUT,
            tcp: TcpConfig { nodelay: Some(true), ..Default::default() },
            ..Default::default()
        };
        let client = Client::new(server.clone(), Some(performance), Some(connection), policy);
        let task = AbortOnDropHandle::new(client.connect());
        let connected = timeout(2 * CONNECT_TIMEOUT, client.wait_for_connect()).await;
        connected.unwrap_or(Err(Error::new(fred::error::ErrorKind::Timeout, "no answer")))?;
        Ok(Self { client, task })
    }
}

/// Takes the client away however its session ends.
struct InUse<'a>(&'a Redis);

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.0.pipe.client.store(None);
        self.0.set_online(false);
    }
}

pub async fn supervise(redis: &Redis, tallies: &Tallies) {
    let mut last_complaint = String::new();
    let mut server = redis.server.clone();
    loop {
        let cause = match run_session(redis, &mut server, tallies).await {
            Ok(cause) => cause.to_owned(),
            Err(error) => error.to_string(),
        };
        if cause != last_complaint {
            tracing::warn!(cause, "no connection to Redis; retrying");
            last_complaint.clone_from(&cause);
        }
        redis.signals.connection_failed(cause);
        if let ServerConfig::Clustered { hosts, .. } = &mut server.server {
            // A seed that is frozen must not be asked first every time.
            hosts.rotate_left(1);
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// Lets the next session find a Cluster even if the node in the URL is the one that has died.
fn remember_primaries(redis: &Redis, client: &Client, server: &mut Config) {
    if let ServerConfig::Clustered { hosts, .. } = &mut server.server {
        *hosts = redis.server.server.hosts();
        let others: Vec<_> =
            client.active_connections().into_iter().filter(|node| !hosts.contains(node)).collect();
        hosts.extend(others);
    }
}

/// Returns why the session ended.
async fn run_session(
    redis: &Redis,
    server: &mut Config,
    tallies: &Tallies,
) -> Result<&'static str, Error> {
    let retry = ReconnectPolicy::new_constant(0, RETRY_PAUSE.as_millis() as u32);
    let mut commands = RedisClient::open(server, Some(retry)).await?;
    remember_primaries(redis, &commands.client, server);
    let mut listener = RedisClient::open(server, None).await?;
    let mut messages = listener.client.message_rx();
    let mut reconnects = commands.client.reconnect_rx();
    let mut topology = commands.client.cluster_change_rx();
    for channel in redis.signals.channels() {
        listener.client.subscribe(channel).await?;
    }

    let _in_use = InUse(redis);
    let mut ticks = interval(WATCHDOG_TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut bad_ticks, mut echoed) = (0, true);
    let server_changed = || {
        redis.incarnation.fetch_add(1, Relaxed);
        redis.signals.nudge_follower();
    };
    redis.pipe.client.store(Some(Arc::new(commands.client.clone())));
    server_changed();
    loop {
        tokio::select! {
            message = messages.recv() => match message {
                Ok(message) => match Signal::decode(message.value.as_bytes().unwrap_or_default()) {
                    Some(Signal::Echo) => echoed = true,
                    Some(signal) => redis.signals.deliver(signal, tallies),
                    None => {}
                },
                // Everything that signals push is also polled for.
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok("the subscription ended"),
            },
            _ = ticks.tick() => {
                let healthy = std::mem::take(&mut echoed) & !redis.pipe.troubled.swap(false, Relaxed);
                bad_ticks = if healthy { 0 } else { bad_ticks + 1 };
                if bad_ticks >= BAD_TICKS_TO_REBUILD {
                    return Ok("it stopped answering");
                }
                redis.signal(Some(redis.signals.node), &Signal::Echo);
            }
            Ok(_) = reconnects.recv() => server_changed(),
            Ok(_) = topology.recv() => {
                remember_primaries(redis, &commands.client, server);
                server_changed();
            }
            _ = &mut commands.task => return Ok("the connection closed"),
            _ = &mut listener.task => return Ok("the connection closed"),
        }
    }
}
