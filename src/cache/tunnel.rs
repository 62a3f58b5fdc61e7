//! WebSockets.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_util::io::InspectReader;

use super::respond::Answer;
use super::{CacheRequest, Engine};
use crate::model::{Body, Forward, Outcome, Reason, time};
use crate::origin::{OriginBody, Reply};

impl Engine {
    /// Answers a WebSocket handshake, and joins the two connections if the origin accepts it.
    pub async fn upgrade(self: Arc<Self>, ask: Arc<CacheRequest>, client: OnUpgrade) -> Answer {
        let with_upgrade = |mut headers: HeaderMap| {
            headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
            headers
        };
        let headers = || with_upgrade(ask.origin_headers());
        let handshake =
            async { self.call(&ask, Method::GET, &headers, None, ask.pass_guard().await?).await };
        let Reply { mut head, body, meaning, .. } = match handshake.await {
            Ok((reply, _)) => reply,
            Err(error) => return Answer::error(error, Some(Forward::Request)),
        };
        let outcome =
            Outcome::Uncached { why: Forward::Request, reason: Reason::Request, header: None };
        let Some(origin) = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| head.status == StatusCode::SWITCHING_PROTOCOLS)
        else {
            return Answer::relayed(head, body.into_body(), meaning, outcome);
        };
        tokio::spawn(tunnel(client, origin, body));
        head.headers = with_upgrade(head.headers);
        Answer::relayed(head, Body::empty(), meaning, outcome)
    }
}

/// `permit` is the handshake's body, which holds the stream's place under the origin's cap.
async fn tunnel(client: OnUpgrade, origin: OnUpgrade, permit: OriginBody) {
    let Ok((client, origin)) = tokio::try_join!(client, origin) else { return };
    let last_read = AtomicI64::new(time::now());
    let watched = |side| {
        InspectReader::new(TokioIo::new(side), |_: &[u8]| last_read.store(time::now(), Relaxed))
    };
    let (mut client, mut origin) = (watched(client), watched(origin));
    let fall_silent = async {
        let left = || {
            permit
                .idle_timeout()
                .saturating_sub(time::duration(time::now() - last_read.load(Relaxed)))
        };
        while left() > Duration::ZERO {
            tokio::time::sleep(left()).await;
        }
    };
    let copy = async {
        // hyper may hand the connection over with its 101 written but not flushed.
        client.flush().await?;
        tokio::io::copy_bidirectional(&mut client, &mut origin).await
    };
    tokio::select! {
        _ = copy => {}
        () = fall_silent => {}
    }
}
