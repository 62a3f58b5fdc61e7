//! Trouble stays where it is: slow readers, slow bodies, large jobs and a stuck log cost other
//! requests nothing. That a request is not held up is shown by its ending while the trouble lasts.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::hot_keys::pin;
use crate::support::*;

const MIB: usize = 1 << 20;
const RESIDENT: [&str; 1] = ["levee_process_resident_memory_bytes"];

/// Returns at the head. Whoever keeps the body without reading it is a slow reader.
async fn open(levee: &Levee, target: &str) -> Incoming {
    levee.get(target).open().await.unwrap().into_body()
}

async fn next_chunk(body: &mut Incoming) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

async fn rest(body: Incoming) -> Bytes {
    body.collect().await.unwrap().to_bytes()
}

#[tokio::test]
async fn slow_downloads_of_huge_bodies_leave_one_fetch_for_every_other_key() {
    let piece = Bytes::from(vec![7; MIB]);
    let (origin, gate) = Origin::gated(move |seen, gate| match seen.target.as_str() {
        "/popular" => Reply::fresh("").bytes(piece.slice(..500_000)).after(gate),
        _ => (0..20).fold(Reply::fresh(""), |reply, _| reply.then(piece.clone())),
    })
    .await;
    let levee = Setup::new(&origin).route("collapse_timeout = \"10m\"").start().await;
    let slow = join_all((0..5).map(async |n| open(&levee, &format!("/huge/{n}")).await)).await;
    let crowd: Vec<_> = (0..30).map(|_| levee.get("/popular").start()).collect();
    levee.has_waiters(29).await;
    gate.open();
    assert!(join_all(crowd).await.into_iter().all(|got| got.unwrap().body.len() == 500_000));
    assert!(levee.get("/popular").await.is_hit());
    assert_eq!(origin.count(), 6);
    for body in slow {
        assert_eq!(rest(body).await.len(), 20 * MIB);
    }
}

#[tokio::test]
async fn slow_readers_of_many_large_entries_keep_memory_within_the_sizing_rule() {
    let body = Bytes::from(vec![7; 6 * MIB]);
    let origin = Origin::start(move |_| Reply::fresh("").bytes(body.clone())).await;
    let levee = Setup::new(&origin).top("l1.max_size = \"64MiB\"").spawn().await;
    levee.get("/first").await;
    // An unoptimised binary is larger than the rule allows for, so growth is what counts here.
    let (before, mut readers) = (levee.metric(&RESIDENT).await, Vec::new());
    for key in 0..150 {
        readers.push(open(&levee, &format!("/{key}")).await);
    }
    let growth = (levee.metric(&RESIDENT).await - before) as usize / MIB;
    assert!(growth <= 64 * 12 / 10 + 16, "{growth} MiB");
    for body in readers.into_iter().step_by(10) {
        assert_eq!(rest(body).await.len(), 6 * MIB);
    }
}

#[tokio::test]
async fn every_client_of_a_slow_body_reads_it_as_it_comes_from_one_fetch() {
    for length in [None, Some("10")] {
        let (origin, gate) = Origin::gated(move |_, gate| {
            let reply = Reply::status(200, "first").header("content-type", "text/plain");
            length
                .into_iter()
                .fold(reply, |reply, length| reply.header("content-length", length))
                .then_wait(gate)
                .then("after")
        })
        .await;
        let levee = Setup::new(&origin).route("ttl = \"10m\"").start().await;
        let mut readers = join_all((0..20).map(|_| open(&levee, "/slow"))).await;
        readers.push(open(&levee, "/slow").await);
        for body in &mut readers {
            assert_eq!(next_chunk(body).await, "first");
        }
        gate.open();
        for body in readers {
            assert_eq!(rest(body).await, "after");
        }
        assert_eq!((levee.get("/slow").await.text(), origin.count()), ("firstafter", 1));
    }
}

#[tokio::test]
async fn a_shared_body_that_breaks_is_an_error_for_every_reader() {
    let (origin, gate) =
        Origin::gated(|_, gate| Reply::fresh("first").then_wait(gate).then_break()).await;
    let levee = Setup::new(&origin).start().await;
    let readers = join_all((0..3).map(|_| open(&levee, "/a"))).await;
    gate.open();
    for body in readers {
        assert!(body.collect().await.is_err());
    }
    assert_eq!(origin.count(), 1);
}

#[tokio::test]
async fn a_request_after_a_purge_does_not_join_a_body_that_is_still_arriving() {
    let (origin, gate) =
        Origin::gated(|seen, gate| Reply::fresh(seen.number).then_wait(gate).then(".")).await;
    let levee = Setup::new(&origin).start().await;
    let before = open(&levee, "/a").await;
    levee.purge(json!({ "urls": ["/a"] })).await;
    let after = open(&levee, "/a").await;
    gate.open();
    assert_eq!([rest(before).await, rest(after).await], ["1.", "2."]);
    assert_eq!(levee.get("/a").await.text(), "2.");
}

#[tokio::test]
async fn cold_long_polls_all_reach_the_origin_before_any_is_answered() {
    let (origin, gate) =
        Origin::gated(|seen, gate| Reply::with("no-store", seen.number).after(gate)).await;
    let redis = Redis::start().await;
    let nodes: [_; 2] =
        Setup::new(&origin).redis(&redis).route("collapse_timeout = \"50ms\"").fleet().await;
    let polls = [0, 0, 0, 1, 1].map(|node| nodes[node].get("/poll").start());
    origin.reached(5).await;
    gate.open();
    assert!(join_all(polls).await.into_iter().all(|got| got.unwrap().status == 200));
}

#[tokio::test]
async fn pins_that_do_not_fit_are_fetched_once_each_and_reported() {
    let origin = Origin::start(|_| Reply::fresh("").bytes(vec![7; 50_000])).await;
    let levee = Setup::new(&origin).top("l1.max_size = \"16MiB\"").start().await;
    for key in 0..600 {
        assert_eq!(pin(&levee, &format!("/{key}"), "1h").await.status, 200);
    }
    origin.reached(600).await;
    eventually("those that are not held are named", async || {
        levee.admin("GET", "/v1/pins").await.text().matches("no room").count()
            >= 600 - 16 * MIB / 50_000
    })
    .await;
    // A pin that is refreshed all the time shows that the timers have come round again and again.
    pin(&levee, "/clock", "100ms").await;
    origin.reached(625).await;
    assert_eq!(origin.seen().iter().filter(|seen| seen.target != "/clock").count(), 600);
}

#[tokio::test]
async fn a_log_that_nobody_reads_loses_lines_and_holds_nothing_up() {
    let origin = Origin::counting().await;
    // The pipe stays open, but only its first line, which has the addresses, is ever read.
    let script = "mkfifo log; head -n 1 < log & exec \"$0\" \"$@\" 2<> log";
    let levee = Levee::spawn_through(script, &Setup::new(&origin).to_toml()).await;
    eventually("lines are dropped", async || {
        join_all((0..100).map(|_| levee.admin("POST", "/v1/reload").into_future())).await;
        levee.metric(&["levee_log_dropped_total"]).await > 0.0
    })
    .await;
    assert_eq!(levee.get("/a").await.status, 200);
}

#[tokio::test]
async fn the_admin_api_and_the_link_to_redis_run_on_no_request_thread() {
    let (origin, redis) = (Origin::counting().await, Redis::start().await);
    let setup = Setup::new(&origin).redis(&redis);
    let levee = setup.spawn().await;
    levee.get("/a").await;
    let urls: String = (0..200_000).map(|n| format!("/warm/{n}\n")).collect();
    let before = levee.process().processor_ticks("worker");
    let job = levee.admin("POST", "/v1/warm").text(urls).await;
    assert_eq!(job.status, 202, "{job:?}");
    origin.reached(2000).await;
    let control = levee.process().processor_ticks("levee");
    // With one core, the worker is also the link.
    let allowed = if levee::config::cores() == 1 { control } else { 2 };
    assert!(control > 10 && levee.process().processor_ticks("worker") <= before + allowed);
    assert!(levee.get("/a").await.is_hit());
    assert_eq!(levee.metric(&["levee_redis_up"]).await, 1.0);
}

#[tokio::test]
async fn an_admin_call_with_too_many_items_is_refused_before_it_takes_memory() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).spawn().await;
    let before = levee.process().peak_memory();
    for (path, status) in [("/v1/purge", 413), ("/v1/warm", 422)] {
        let body = format!("{{\"urls\": [{}\"/\"]}}", "\"/a\",".repeat(22 * MIB));
        // Written by hand, since a client library may not read an answer that comes this early.
        let mut socket = TcpStream::connect(levee.admin_address).await.unwrap();
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {TOKEN}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let _ = socket.write_all((head + &body).as_bytes()).await;
        let mut answer = [0; 12];
        tokio::io::AsyncReadExt::read_exact(&mut socket, &mut answer).await.unwrap();
        assert_eq!(answer, format!("HTTP/1.1 {status}").as_bytes());
    }
    assert!(levee.process().peak_memory() - before < 100 * MIB);
}

#[tokio::test]
async fn a_node_with_no_descriptors_left_says_so_and_still_answers_its_health_check() {
    let origin = Origin::counting().await;
    let levee =
        Levee::spawn_through("ulimit -n 100; exec \"$0\" \"$@\"", &Setup::new(&origin).to_toml())
            .await;
    let socket = hyper_util::rt::TokioIo::new(TcpStream::connect(levee.address).await.unwrap());
    let (mut early, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let crowd = join_all((0..150).map(|_| TcpStream::connect(levee.address))).await;
    levee.process().says("out of file descriptors").await;
    for key in 0..30 {
        let request = http::Request::get(format!("/{key}")).header("host", "a").body(String::new());
        let response = early.send_request(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 503);
        assert!(
            String::from_utf8_lossy(&rest(response.into_body()).await)
                .contains("out-of-descriptors")
        );
    }
    for _ in 0..20 {
        assert_eq!(levee.admin("GET", "/healthz").await.status, 200);
    }
    drop(crowd);
    assert_eq!(levee.metric(&["levee_breaker_state"]).await, 0.0);
    eventually("it serves again", async || levee.get("/a").await.status == 200).await;
}
