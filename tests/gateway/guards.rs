//! Bloom guards.

use tokio::io::AsyncWriteExt;

use crate::support::*;

/// Ids that start with `junk` do not exist, and a POST creates the id in its body.
fn catalogue(seen: &Seen) -> Reply {
    match seen.method.as_str() {
        "POST" => Reply::status(201, "")
            .header("location", &format!("/items/{}", str::from_utf8(&seen.body).unwrap())),
        _ if seen.target.contains("junk") => Reply::status(404, ""),
        _ => Reply::fresh(&seen.target),
    }
}

pub fn guarded(origin: &Origin, settings: &str) -> Setup {
    let collection = "[[routes]]\nname = \"list\"\npath = \"/items\"\norigin = \"api\"";
    let guard =
        format!("[routes.guard]\ncapacity = 10000\nfalse_positive_rate = 0.000001\n{settings}");
    Setup::new(origin).path("/items/{id}").route(&guard).route(collection)
}

pub async fn load(node: &Levee, ids: &str) {
    let got = node.admin("PUT", "/v1/guards/api").text(ids.to_owned()).await;
    assert_eq!(got.status, 200, "{got:?}");
}

pub async fn passes(node: &Levee, id: &str) -> bool {
    !node.get(&format!("/items/{id}")).await.cache().ends_with("detail=guard")
}

#[tokio::test]
async fn a_guard_passes_everything_until_it_is_loaded_and_then_only_known_ids_on_every_node() {
    let origin = Origin::start(catalogue).await;
    let redis = Redis::start().await;
    let nodes: [_; 2] = guarded(&origin, "probe_rate = 0").redis(&redis).fleet().await;
    assert!(passes(&nodes[1], "junk0").await);
    load(&nodes[0], "\u{feff}1\r\n\r\n caf\u{e9} au lait \r\n").await;
    for node in nodes.iter().rev() {
        assert!(passes(node, "1").await && passes(node, "caf%c3%a9%20au%20lait").await);
        let refused = node.get("/items/junk1").await;
        assert_eq!((refused.status, refused.json()["code"].as_str()), (404, Some("guard")));
    }
    let handshake =
        nodes[0].get("/items/junk2").header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!((handshake.await.status, origin.count()), (404, 3));
    assert_eq!(nodes[0].request("PUT", "/items/new").await.status, 200);
    assert_eq!(nodes[1].explain("/items/junk1", &[]).await["reason"], "guard");
    assert_eq!(nodes[1].admin("GET", "/v1/guards/api").await.json()["estimated_ids"], 3);
}

#[tokio::test]
async fn the_fleet_knows_a_created_id_before_the_write_is_answered() {
    let origin = Origin::start(catalogue).await;
    let redis = Redis::start().await;
    let setup = guarded(&origin, "probe_rate = 0").redis(&redis);
    let [one, other] = setup.fleet().await;
    load(&one, "1").await;
    one.request("POST", "/items").body("posted").await;
    one.request("PUT", "/items/put").await;
    one.admin("POST", "/v1/guards/api/ids").json(json!({ "ids": ["added", 7] })).await;
    one.admin("POST", "/v1/guards/api/ids").text("listed\r\n").await;
    for id in ["posted", "put", "added", "7", "listed"] {
        assert!(passes(&other, id).await, "{id}");
    }
    // A new node has them from the stored filter, with no log to read them in.
    one.stop().await;
    other.stop().await;
    redis.call("DEL levee:{fleet}:log");
    let later = setup.start().await;
    eventually("it loads the filter", async || {
        !passes(&later, &format!("junk{}", fastrand::u32(..))).await
    })
    .await;
    assert!(passes(&later, "posted").await && passes(&later, "listed").await);
}

#[tokio::test]
async fn the_id_in_the_body_of_a_201_with_no_location_is_learned() {
    let origin = Origin::start(|seen| match seen.method.as_str() {
        "POST" => Reply::status(201, "")
            .header("content-type", "application/json")
            .bytes(seen.body.clone()),
        _ => catalogue(seen),
    })
    .await;
    let redis = Redis::start().await;
    let [one, other] = guarded(&origin, "probe_rate = 0").redis(&redis).fleet().await;
    load(&one, "1").await;
    for (id, made) in
        [("7", json!({ "id": 7, "name": "Ann" })), ("b", json!({ "data": { "id": "b" } }))]
    {
        assert!(!passes(&other, id).await);
        assert_eq!(one.request("POST", "/items").json(made.clone()).await.json(), made);
        assert!(passes(&other, id).await, "{id}");
    }
}

#[tokio::test]
async fn probes_find_an_id_made_behind_the_gateways_back_and_junk_is_held_to_the_probe_rate() {
    let (origin, gate) = Origin::gated(|seen, gate| catalogue(seen).after(gate)).await;
    let levee = guarded(&origin, "probe_rate = 3").start().await;
    load(&levee, "1").await;
    let started = std::time::Instant::now();
    let clients: Vec<_> = (0..20).map(|_| levee.get("/items/new").start()).collect();
    levee.has_waiters(19).await;
    gate.open();
    assert!(join_all(clients).await.into_iter().all(|got| got.unwrap().status == 200));
    for n in 0..200 {
        assert_eq!(levee.get(&format!("/items/junk{n}")).await.status, 404);
    }
    assert!((origin.count() - 1) as f64 <= 3.0 + 3.0 * started.elapsed().as_secs_f64());
    assert!(passes(&levee, "new?learned").await);
}

#[tokio::test]
async fn an_id_added_during_a_rebuild_is_kept_and_a_broken_upload_changes_nothing() {
    let origin = Origin::start(catalogue).await;
    let redis = Redis::start().await;
    let [one, other] = guarded(&origin, "probe_rate = 0").redis(&redis).fleet().await;
    load(&one, "old").await;
    for finishes in [false, true] {
        let mut upload = tokio::net::TcpStream::connect(one.admin_address).await.unwrap();
        let head = format!(
            "PUT /v1/guards/api HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: 8\r\n"
        );
        upload
            .write_all(
                format!("{head}expect: 100-continue\r\nconnection: close\r\n\r\n").as_bytes(),
            )
            .await
            .unwrap();
        // The gateway asks for the body once the rebuild has begun.
        upload.readable().await.unwrap();
        upload.write_all(b"new\n").await.unwrap();
        other.request("PUT", &format!("/items/during-{finishes}")).await;
        assert!(passes(&one, &format!("old?{finishes}")).await);
        if finishes {
            upload.write_all(b"last").await.unwrap();
            tokio::io::copy(&mut upload, &mut tokio::io::sink()).await.unwrap();
        }
    }
    for node in [&one, &other] {
        assert!(
            passes(node, "during-true").await
                && passes(node, "new").await
                && passes(node, "last").await
        );
        assert!(!passes(node, "old?again").await);
    }
}

#[tokio::test]
async fn one_node_loads_the_source_and_reloads_it_when_it_is_due() {
    let (origin, changed) = Origin::gated(|seen, changed| match seen.target.as_str() {
        "/ids" => Reply::status(200, if changed.is_open() { "second\n" } else { "first\n" }),
        _ => catalogue(seen),
    })
    .await;
    let redis = Redis::start().await;
    let source = |every| {
        guarded(
            &origin,
            &format!("probe_rate = 0\nsource = \"{}/ids\"\nreload_every = {every}", origin.url),
        )
        .redis(&redis)
    };
    let nodes: [_; 3] = source(3600).fleet().await;
    for node in &nodes {
        eventually("it has the filter", async || {
            node.status().await["routes"][0]["guard"]["loaded"] == true
        })
        .await;
    }
    assert_eq!(origin.count(), 1);
    assert_eq!(origin.seen()[0].header("host"), origin.address.to_string());
    changed.open();
    for node in &nodes {
        node.reload_with(&source(1)).await;
    }
    eventually("the new list arrives", async || passes(&nodes[2], "second").await).await;
}

#[tokio::test]
async fn a_guard_can_judge_a_query_parameter() {
    let origin = Origin::start(catalogue).await;
    let levee =
        Setup::new(&origin).route("guard = { id = \"?sku\", probe_rate = 0 }").start().await;
    load(&levee, "a b\nc+d").await;
    for (query, expected) in
        [("?sku=a+b", true), ("?x=1&sku=c+d", true), ("?other=1", true), ("?sku=junk", false)]
    {
        assert_eq!(passes(&levee, query).await, expected, "{query}");
    }
}

#[tokio::test]
async fn nodes_put_back_a_filter_that_redis_has_lost() {
    let origin = Origin::start(catalogue).await;
    let redis = Redis::start().await;
    let setup = guarded(&origin, "probe_rate = 0").redis(&redis);
    let keeper = setup.start().await;
    load(&keeper, "kept").await;
    for loss in ["FLUSHALL", "DEL levee:{guard:api}:bits", "DEL levee:{guard:api}:meta"] {
        redis.call(loss);
        let newcomer = setup.start().await;
        eventually("it is put back", async || {
            newcomer.status().await["routes"][0]["guard"]["loaded"] == true
        })
        .await;
        assert!(passes(&newcomer, "kept").await && !passes(&newcomer, "junk").await);
        newcomer.stop().await;
    }
}

#[tokio::test]
async fn an_id_added_while_the_source_draws_up_its_list_is_kept() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.target.as_str() {
        "/ids" => Reply::status(200, "listed").after(gate),
        _ => catalogue(seen),
    })
    .await;
    let levee =
        guarded(&origin, &format!("probe_rate = 0\nsource = \"{}/ids\"", origin.url)).start().await;
    origin.reached(1).await;
    levee.request("PUT", "/items/meanwhile").await;
    gate.open();
    eventually("it is loaded", async || {
        levee.status().await["routes"][0]["guard"]["loaded"] == true
    })
    .await;
    assert!(passes(&levee, "meanwhile").await && !passes(&levee, "junk").await);
}
