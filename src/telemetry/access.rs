//! The access log, on standard output. A slow reader loses lines; it never slows a request.

use std::io::{BufWriter, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use metrics::Counter;

use super::Metrics;
use super::finished::{Finished, RequestLine};
use crate::config::LogFormat;

const BACKLOG: usize = 16_384;
const BATCH_PAUSE: Duration = Duration::from_millis(10);

pub struct AccessLog {
    lines: SyncSender<Box<Finished>>,
    dropped: Counter,
}

impl AccessLog {
    /// The writing thread ends when this is dropped.
    pub fn new(format: LogFormat, metrics: &Metrics) -> Self {
        let (lines, queue) = sync_channel(BACKLOG);
        std::thread::spawn(move || write_all(&queue, format));
        Self { lines, dropped: metrics.counter("levee_access_log_dropped_total", &[]) }
    }

    pub(super) fn write(&self, finished: Finished) {
        if self.lines.try_send(Box::new(finished)).is_err() {
            self.dropped.increment(1);
        }
    }
}

fn write_all(queue: &Receiver<Box<Finished>>, format: LogFormat) -> std::io::Result<()> {
    let mut output = BufWriter::new(std::io::stdout());
    while let Ok(first) = queue.recv() {
        for finished in std::iter::once(first).chain(queue.try_iter()) {
            writeln!(output, "{}", line(&finished, format))?;
        }
        output.flush()?;
        // Waking this thread for every line would cost each request a system call.
        std::thread::sleep(BATCH_PAUSE);
    }
    Ok(())
}

fn line(finished: &Finished, format: LogFormat) -> String {
    let RequestLine { client, method, path, route, .. } = &finished.request;
    let time = humantime::format_rfc3339_millis(finished.request.began);
    let id = String::from_utf8_lossy(finished.request.request_id.as_bytes());
    let cache = finished.cache_status.to_str().unwrap_or_default();
    let (status, ms) = (finished.status.as_u16(), finished.took.as_micros() as f64 / 1e3);
    match format {
        LogFormat::Text => {
            let route = route.as_deref().unwrap_or("-");
            format!("{time} {client} {route} {method} {path:?} {status} {ms}ms {cache:?} {id:?}")
        }
        LogFormat::Json => serde_json::json!({
            "time": time.to_string(), "client": client, "route": route, "method": method.as_str(),
            "path": path, "status": status, "ms": ms, "cache_status": cache, "request_id": id,
        })
        .to_string(),
    }
}
