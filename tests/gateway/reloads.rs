//! Reloading and stopping without losing a request.

use crate::support::*;

#[tokio::test]
async fn entries_stay_unless_their_keys_meaning_changes_and_a_new_ttl_applies_to_them() {
    let origin = Origin::start(|seen| Reply::status(200, seen.number)).await;
    let with = |route: &str| Setup::new(&origin).route(route);
    let levee = with("ttl = 1000").start().await;
    levee.get("/a").await;
    assert_eq!(
        levee.reload_with(&with("ttl = 100000").origin("timeout = 9")).await.json()["needs_restart"],
        json!([])
    );
    let kept = levee.get("/a").await;
    assert!(kept.text() == "1" && kept.ttl() > 89_000, "{kept:?}");
    levee.reload_with(&with("ttl = 100000\nkey.headers = [\"x-org\"]")).await;
    assert_eq!(levee.get("/a").await.text(), "2");
    let answer =
        levee.reload_with(&with("key.headers = [\"x-org\"]").top("l1.max_size = 100000")).await;
    assert_eq!(answer.json()["needs_restart"], json!(["l1"]));
    assert_eq!(levee.get("/a").await.cache(), "fwd=uri-miss; detail=no-lifetime");
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_settings_running_and_says_why() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).spawn().await;
    levee.get("/a").await;
    let refused = levee
        .reload_with(
            &Setup::new(&origin).path("/b").top("tls = { cert = \"none\", key = \"none\" }"),
        )
        .await;
    assert!(refused.status == 422 && refused.text().contains("tls.cert"), "{refused:?}");
    std::fs::write(levee.config_file(), Setup::new(&origin).route("ttll = 1").to_toml()).unwrap();
    levee.process().signal("HUP");
    levee.process().says("did you mean ttl?").await;
    assert!(levee.get("/a").await.is_hit());
    std::fs::write(levee.config_file(), Setup::new(&origin).path("/b").to_toml()).unwrap();
    levee.process().signal("HUP");
    eventually("the good file is loaded", async || levee.get("/a").await.status == 404).await;
}

#[tokio::test]
async fn a_new_certificate_is_served_after_a_reload() {
    let (origin, old, new) = (Origin::counting().await, Authority::new(), Authority::new());
    let levee = Setup::new(&origin).top(&old.listener_toml()).start().await;
    assert!(new.connect(levee.address, "http/1.1").await.is_err());
    std::fs::copy(&new.cert, &old.cert).unwrap();
    std::fs::copy(&new.key, &old.key).unwrap();
    levee.admin("POST", "/v1/reload").await;
    assert!(new.connect(levee.address, "http/1.1").await.is_ok());
}

/// A client that keeps its connections alive, and retries nothing.
fn keep_alive() -> reqwest::Client {
    reqwest::Client::builder()
        .tls_backend_preconfigured(levee::config::unused_tls())
        .no_proxy()
        .build()
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_reloads_and_a_rolling_restart_lose_no_request() {
    let origin = Origin::start(|seen| Reply::status(200, &seen.target).slowly(2)).await;
    let redis = Redis::start().await;
    let setup = |ttl: usize| {
        Setup::new(&origin)
            .redis(&redis)
            .route(&format!("ttl = {ttl}"))
            .top("limits.drain_delay = \"1s\"")
    };
    let mut nodes = vec![setup(1).spawn().await, setup(1).spawn().await];
    // What a load balancer would have: the nodes whose /readyz is on.
    let in_service =
        parking_lot::Mutex::new(nodes.iter().map(|node| node.address).collect::<Vec<_>>());
    let (done, client) = (Gate::closed(), keep_alive());
    let load = join_all((0..4).map(async |_| {
        while !done.is_open() {
            let (address, path) = (
                *fastrand::choice(in_service.lock().iter()).unwrap(),
                format!("/{}", fastrand::u8(..)),
            );
            assert_eq!(
                client
                    .get(format!("http://{address}{path}"))
                    .send()
                    .await
                    .unwrap()
                    .text()
                    .await
                    .unwrap(),
                path
            );
        }
    }));
    let operator = async {
        for round in 0..100 {
            assert_eq!(
                nodes[round % 2]
                    .reload_with(&setup(round + 1).origin(&format!("timeout = {}", 30 + round % 3)))
                    .await
                    .status,
                200
            );
        }
        for _ in 0..2 {
            let mut old = nodes.remove(0);
            old.process().signal("TERM");
            eventually("it is not ready", async || old.admin("GET", "/readyz").await.status == 503)
                .await;
            in_service.lock().retain(|address| *address != old.address);
            assert!(old.process.as_mut().unwrap().exit().await.success());
            nodes.push(setup(1).spawn().await);
            in_service.lock().push(nodes[1].address);
        }
        done.open();
    };
    tokio::join!(load, operator);
    assert_eq!(
        nodes[0].try_purge(json!({ "all": true })).await.json(),
        json!({ "nodes": 2, "acknowledged": 2 })
    );
}

#[tokio::test]
async fn a_stop_finishes_the_requests_under_way_but_only_until_its_deadline() {
    let never = Gate::closed();
    let (origin, gate) = Origin::gated(move |seen, gate| {
        Reply::fresh("done").after(if seen.target == "/slow" { gate } else { &never })
    })
    .await;
    let mut levee = Setup::new(&origin).top("limits.drain_timeout = \"3s\"").spawn().await;
    let (slow, stuck) = (levee.get("/slow").start(), tokio::spawn(levee.get("/stuck").try_send()));
    origin.reached(2).await;
    levee.process().signal("TERM");
    eventually("it stops accepting", async || {
        tokio::net::TcpStream::connect(levee.address).await.is_err()
    })
    .await;
    gate.open();
    let slow = slow.await.unwrap();
    assert_eq!((slow.text(), slow.header("connection").as_str()), ("done", "close"));
    assert!(levee.process.as_mut().unwrap().exit().await.success());
    assert!(stuck.await.unwrap().is_err());
}
