//! `levee demo`: a slow sample API behind a gateway.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use clap::Args;
use http::StatusCode;
use serde_json::json;

use super::output::{Exit, say};
use super::serve::Serve;
use crate::app::{self, Node};

const DELAY: Duration = Duration::from_secs(1);
const PRODUCTS: u32 = 1000;

static FETCHES: AtomicU64 = AtomicU64::new(0);

#[derive(Args)]
pub struct Demo {
    /// Where clients connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Where the admin API is
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9080")]
    admin_listen: SocketAddr,
    /// Run only the sample API, on the --listen address
    #[arg(long)]
    api_only: bool,
}

impl Demo {
    pub(super) fn run(self) -> anyhow::Result<Exit> {
        let address = if self.api_only { self.listen } else { ([127, 0, 0, 1], 0).into() };
        let socket =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let origin = format!("http://{}", socket.local_addr()?);
        if self.api_only {
            say(format_args!("The sample API is at {origin}/products/1"));
            return super::client::block_on(serve_api(socket));
        }
        std::thread::spawn(|| super::client::block_on(serve_api(socket)));
        let flags = Serve {
            origin: vec![origin],
            ttl: Some("30s".into()),
            listen: Some(self.listen.to_string()),
            admin_listen: Some(self.admin_listen.to_string()),
            ..Serve::default()
        };
        let (config, sources) = flags.load()?;
        app::run(config, sources, print_tour).map(|()| Exit::Done)
    }
}

fn print_tour(node: &Node) {
    let (gateway, admin) =
        (format!("http://{}", node.address), format!("http://{}", node.admin_address));
    let levee = std::env::args().next().unwrap_or("levee".into());
    let at = if admin == super::client::DEFAULT_ADMIN {
        String::new()
    } else {
        format!(" --admin {admin}")
    };
    say(format_args!(
        r#"
Levee is in front of a sample API that takes a second for each answer. Watch Cache-Status.

  # A miss, then a hit:
  curl -i {gateway}/products/1
  curl -i {gateway}/products/1

  # A stampede of 50 clients, who all get the same fetch:
  curl -sZ --parallel-immediate '{gateway}/products/2#[1-50]' | sort | uniq -c

  # What does not exist is remembered too:
  curl -i {gateway}/products/99999

  # A write purges its URL, and a tag purges many:
  curl -i -X PUT {gateway}/products/1
  {levee} purge --tag products{at}

  # A private response is never shared. CacheRequest why:
  curl -i {gateway}/me
  {levee} explain /me{at}

The status page is at {admin}/. Ctrl-C stops the demo."#
    ));
}

async fn serve_api(socket: TcpListener) -> anyhow::Result<Exit> {
    let me = async || ([("cache-control", "private")], slowly(json!({ "cart": [] })).await);
    let api = Router::new()
        .route("/", get(async || "Try /products/1 or /me\n"))
        .route("/products/{id}", get(product).put(async || StatusCode::NO_CONTENT))
        .route("/me", get(me));
    socket.set_nonblocking(true)?;
    axum::serve(tokio::net::TcpListener::from_std(socket)?, api).await?;
    Ok(Exit::Done)
}

async fn product(Path(id): Path<u32>) -> Response {
    if !(1..=PRODUCTS).contains(&id) {
        return (StatusCode::NOT_FOUND, slowly(json!({ "error": "no such product" })).await)
            .into_response();
    }
    let headers = [
        ("cache-control", "max-age=30, stale-while-revalidate=60".into()),
        ("surrogate-key", format!("products product:{id}")),
    ];
    (headers, slowly(json!({ "id": id, "price": 100 + id * 7 % 900 })).await).into_response()
}

/// Each answer says which fetch made it, so that a cached one can be told from a new one.
async fn slowly(mut answer: serde_json::Value) -> impl IntoResponse {
    answer["fetch"] = (FETCHES.fetch_add(1, Relaxed) + 1).into();
    tokio::time::sleep(DELAY).await;
    ([("content-type", "application/json")], format!("{answer}\n"))
}
