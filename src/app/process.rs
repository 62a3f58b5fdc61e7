//! Running a node as the whole process: its threads, its logs and its signals.

use std::time::Duration;

use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::node::Node;
use crate::config::{Config, Sources};
use crate::telemetry::logs;

const LAST_LINES: Duration = Duration::from_secs(1);

/// Returns after a graceful stop. `on_ready` is called once the node is serving.
pub fn run(config: Config, sources: Sources, on_ready: impl FnOnce(&Node)) -> anyhow::Result<()> {
    let log = logs::start(&config.log);
    // The usual soft limit of 1,024 descriptors is far below `limits.max_connections`.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let [mut terminate, mut interrupt, mut hang_up] = [
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::hangup())?,
        ];
        let node = Node::start(config, sources).await?;
        tracing::info!(listen = %node.address, admin = %node.admin_address, "ready");
        on_ready(&node);
        loop {
            tokio::select! {
                _ = hang_up.recv() => node.reload().await,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
        tracing::info!("stopping; interrupt again to stop at once");
        tokio::select! {
            () = node.stop() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    });
    // On another thread, since whoever reads the log may have stopped.
    let flushed = runtime.spawn_blocking(|| drop(log));
    let _ = runtime.block_on(async { timeout(LAST_LINES, flushed).await });
    runtime.shutdown_timeout(Duration::from_millis(100));
    served
}
