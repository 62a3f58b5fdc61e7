//! WebSockets.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_util::io::InspectReader;

use crate::cache::{Answer, CacheRequest, Upstream};
use crate::model::time::{self, Clock};
use crate::model::{Body, Forward, Outcome, Reason, Response};
use crate::origin::{OriginBody, OriginResponse};

/// Answers a WebSocket handshake, and joins the two connections if the origin accepts it.
pub async fn upgrade(
    upstream: Arc<Upstream>,
    request: Arc<CacheRequest>,
    client: OnUpgrade,
) -> Answer {
    let with_upgrade = |mut headers: HeaderMap| {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        headers
    };
    let headers = || with_upgrade(request.origin_headers());
    let handshake = async {
        upstream
            .call(&request, Method::GET, &headers, None, &mut Upstream::pass_guard(&request).await?)
            .await
    };
    let mut response = match handshake.await {
        Ok((response, _)) => response,
        Err(error) => return Answer::error(error, Some(Forward::Request)),
    };
    let outcome =
        Outcome::Uncached { why: Forward::Request, reason: Reason::Request, header: None };
    match response.head.extensions.remove::<OnUpgrade>() {
        Some(origin) if response.head.status == StatusCode::SWITCHING_PROTOCOLS => {
            let OriginResponse { mut head, body, .. } = response;
            tokio::spawn(tunnel(client, origin, body));
            head.headers = with_upgrade(head.headers);
            Answer::new(Response::from_parts(head, Body::empty()), outcome, false)
        }
        _ => Answer::relayed(response, outcome),
    }
}

/// `permit` is the handshake's body, which holds the stream's place under the origin's cap.
async fn tunnel(client: OnUpgrade, origin: OnUpgrade, permit: OriginBody) {
    let Ok((client, origin)) = tokio::try_join!(client, origin) else { return };
    let (clock, last_read) = (Clock::start(), AtomicI64::new(0));
    let watched = |side| {
        InspectReader::new(TokioIo::new(side), |_: &[u8]| last_read.store(clock.now(), Relaxed))
    };
    let (mut client, mut origin) = (watched(client), watched(origin));
    let fall_silent = async {
        let left = || {
            permit
                .idle_timeout()
                .saturating_sub(time::duration(clock.now() - last_read.load(Relaxed)))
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
