//! Lists of ids and URLs as people export them, and ids that no list has yet.

use crate::guards::{guarded, load, passes};
use crate::support::*;

async fn try_load(node: &Levee, query: &str, list: &str) -> Got {
    node.admin("PUT", &format!("/v1/guards/api{query}")).text(list.to_owned()).await
}

#[tokio::test]
async fn an_exported_list_is_read_right_or_refused_with_nothing_changed() {
    let origin = Origin::counting().await;
    let levee = guarded(&origin, "probe_rate = 0").start().await;
    let lists = [
        ("", "\"id\"\n\"11\"\n\"12\"\n", ""),
        ("", "11.0\n12.0\n", ""),
        ("?column=id", "name;id\r\nAnn;11\r\nJo;12\r\n", ""),
        ("", "id,name\n11,Ann\n12,Jo\n", "several columns: \"id\", \"name\""),
        ("", "11,12,13", "several columns"),
        ("?column=sku", "id,name\n11,Ann\n", "has no column \"sku\""),
        ("", "<!doctype html><title>Sign in</title>", "a web page"),
    ];
    for (round, (query, list, refusal)) in lists.into_iter().enumerate() {
        let got = try_load(&levee, query, list).await;
        assert_eq!(got.status, if refusal.is_empty() { 200 } else { 422 }, "{got:?}");
        assert!(got.json()["detail"].as_str().unwrap_or_default().contains(refusal), "{got:?}");
        for (id, expected) in [("11", true), ("12", true), ("Ann", false)] {
            assert_eq!(passes(&levee, &format!("{id}?{round}")).await, expected, "{list}");
        }
    }
}

#[tokio::test]
async fn a_source_is_read_by_its_column_and_a_sign_in_page_changes_nothing() {
    let (origin, expired) = Origin::gated(|seen, expired| match seen.target.as_str() {
        "/ids" if expired.is_open() => Reply::status(200, "<html>\n<form>\n</form>"),
        "/ids" => Reply::status(200, "id,name\n11,Ann"),
        _ => Reply::fresh(""),
    })
    .await;
    let source = format!("source = \"{}/ids\"\ncolumn = \"id\"\nreload_every = 0.3", origin.url);
    let levee = guarded(&origin, &format!("probe_rate = 0\n{source}")).spawn().await;
    levee.process().says("loaded the guard").await;
    expired.open();
    levee.process().says("looks like a web page").await;
    assert!(passes(&levee, "11").await && !passes(&levee, "12").await);
}

#[tokio::test]
async fn a_list_that_lacks_the_ids_which_any_node_has_lately_served_needs_force() {
    let (origin, redis) = (Origin::counting().await, Redis::start().await);
    let [busy, idle] = guarded(&origin, "probe_rate = 0").redis(&redis).fleet().await;
    for id in 0..10 {
        busy.get(&format!("/items/{id}")).await;
    }
    eventually("the sightings are shared", async || {
        let table = redis.call("HGETALL levee:{guard-seen:api}:table");
        table.to_string().matches('[').count() == 12
    })
    .await;
    for node in [&busy, &idle] {
        let refused = try_load(node, "", "1\n2\nAnn\nJo").await;
        assert!(refused.status == 422 && refused.text().contains("lacks 8 of 10"), "{refused:?}");
    }
    assert!(passes(&busy, "anything").await);
    assert_eq!(try_load(&idle, "?force=true", "Ann").await.status, 200);
    assert!(!passes(&busy, "other").await);
}

#[tokio::test]
async fn any_number_of_real_ids_that_the_guard_lacks_can_be_read_at_once() {
    let (origin, gate) = Origin::gated(|_, gate| Reply::fresh("").after(gate)).await;
    let levee = guarded(&origin, "probe_rate = 10").start().await;
    load(&levee, "old").await;
    let together: Vec<_> = (0..30).map(|id| levee.get(&format!("/items/{id}")).start()).collect();
    levee.has_flights(30).await;
    gate.open();
    assert!(join_all(together).await.into_iter().all(|got| got.unwrap().status == 200));
    for id in 30..60 {
        assert!(passes(&levee, &id.to_string()).await, "{id}");
    }
}

#[tokio::test]
async fn a_sitemap_or_a_column_of_urls_is_warmed() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).start().await;
    let sitemap = "<urlset><url><loc>https://shop.example/a?b=1&amp;c=2</loc></url></urlset>";
    for (query, list, url) in
        [("", sitemap, "/a?b=1&c=2"), ("?column=Page", "Views,Page\n9,/d\n", "/d")]
    {
        let job = levee.admin("POST", &format!("/v1/warm{query}")).text(list).await;
        assert_eq!(crate::warming::ended(&levee, &job.header("location")).await["stored"], 1);
        assert!(levee.get(url).await.is_hit());
    }
}
