//! What a release has stored for its users opens whole in every later one.

use levee::model::Envelope;

use crate::guards::{guarded, passes};
use crate::support::*;

#[tokio::test]
async fn the_pins_guards_and_purges_of_schema_1_are_read() {
    let origin =
        Origin::start(|seen| Reply::fresh("").header("cache-tag", &seen.target.replace('/', ":")))
            .await;
    let redis = Redis::start().await;
    let others = "[[routes]]\nname = \"other\"\npath = \"/other\"\norigin = \"api\"\n[[routes]]\nname = \"rest\"\npath = \"/x/{*rest}\"\norigin = \"api\"";
    let levee = guarded(&origin, "probe_rate = 0").route(others).redis(&redis).start().await;
    let entries = [
        ("/x/url", "uri-miss"),
        ("/x/prefix/a", "uri-miss"),
        ("/x/tagged", "uri-miss"),
        ("/other", "uri-miss"),
        ("/x/soft", "fwd=stale"),
        ("/x/kept", "hit"),
    ];
    for (path, _) in entries {
        levee.get(path).await;
    }
    redis.call_with(&[b"EVAL", include_bytes!("../fixtures/v1/keyspace.lua"), b"0"]);

    let pins = json!({ "pins": [{ "url": "/x/pinned?a=1", "every": "1h", "problem": null }] });
    eventually("the filter is read", async || {
        levee.status().await["routes"][0]["guard"]["loaded"] == true
    })
    .await;
    eventually("the log is read", async || {
        levee.explain("/x/soft", &[]).await["entry"]["ttl"].as_i64() < Some(0)
    })
    .await;
    assert_eq!(levee.admin("GET", "/v1/pins").await.json(), pins);
    for (id, expected) in [("loaded", true), ("caf%C3%A9", true), ("added", true), ("junk", false)]
    {
        assert_eq!(passes(&levee, id).await, expected, "{id}");
    }
    for (path, expected) in entries {
        assert!(levee.get(path).await.cache().contains(expected), "{path}");
    }
}

/// Its audience was decided by rules that shared too much.
#[test]
fn an_envelope_of_format_1_is_a_miss() {
    assert_eq!(Envelope::decode(include_bytes!("../fixtures/v1/envelope.bin"), 1 << 20), None);
}
