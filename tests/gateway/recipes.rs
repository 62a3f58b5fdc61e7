//! The configurations in the manual, run as they are written.

use levee::policy::coding::Coding;

use crate::support::*;

const SECRETS: [(&str, &str); 2] =
    [("WEATHER_KEY", "hunter2-key"), ("WEATHER_APP_ID", "hunter2&id")];

fn toml_blocks(markdown: &str) -> impl Iterator<Item = &str> {
    markdown.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next())
}

struct Recipe {
    nodes: Vec<Levee>,
    redis: Redis,
}

impl Recipe {
    /// Two processes with every log on. Only the addresses differ from the manual.
    async fn run(origin_name: &str, origin: &Origin) -> Self {
        let mut recipes = toml_blocks(include_str!("../../docs/recipes.md"));
        let toml = recipes.find(|toml| toml.contains(&format!("[origins.{origin_name}]"))).unwrap();
        let redis = Redis::start().await;
        let (origin_url, redis_url) = (format!("LEVEE__ORIGINS__{origin_name}__URL"), redis.url());
        let environment = [
            (origin_url.as_str(), origin.url.as_str()),
            ("LEVEE__REDIS__URL", &redis_url),
            ("LEVEE__REDIS__TIMEOUT", "10s"),
            ("LEVEE__LOG__LEVEL", "trace"),
            ("LEVEE__LOG__ACCESS", "true"),
            SECRETS[0],
            SECRETS[1],
        ];
        Self { nodes: join_all([(); 2].map(|()| Levee::spawn(toml, &environment))).await, redis }
    }

    async fn assert_nowhere(&self, secret: &str, url: &str, headers: &[&str]) {
        let mut places = vec![self.redis.contents()];
        for node in &self.nodes {
            node.process().says("levee; ").await;
            places.extend([node.process().output(), node.explain(url, headers).await.to_string()]);
            for path in ["/metrics", "/v1/status", "/v1/hot-keys", "/v1/pins"] {
                places.push(node.admin("GET", path).await.text().into());
            }
        }
        for place in places {
            assert!(!place.contains(secret), "{place}");
        }
    }
}

#[tokio::test]
async fn a_shop_shares_among_visitors_and_never_touches_a_session() {
    let origin = Origin::start(|seen| match seen.target.starts_with("/products") {
        true => Reply::status(200, seen.header("cookie")).header("set-cookie", "cart=new"),
        false => Reply::status(200, seen.header("cookie")),
    })
    .await;
    let shop = Recipe::run("shop", &origin).await;
    let [one, other] = &shop.nodes[..] else { unreachable!() };
    one.get("/home").header("cookie", "_ga=1; _ga_X=2").await;
    assert_eq!(
        (other.get("/home").header("cookie", "_fbp=3").await.text(), origin.count()),
        ("", 1)
    );
    for cart in ["cart=alice", "cart=bob"] {
        assert_eq!(
            other.get("/home").header("cookie", &format!("_ga=1; {cart}")).await.text(),
            cart
        );
    }
    for (node, path) in [(one, "/products/1?utm_source=a"), (other, "/products/1")] {
        let got = node.get(path).header("cookie", "cart=alice").await;
        assert_eq!((got.text(), got.header("set-cookie").as_str(), origin.count()), ("", "", 4));
    }
    let write = one.request("POST", "/products/1").header("cookie", "_ga=1; cart=alice").await;
    assert_eq!(
        (write.text(), write.header("set-cookie").as_str()),
        ("_ga=1; cart=alice", "cart=new")
    );
}

#[tokio::test]
async fn a_paid_api_gets_its_secrets_and_nobody_else_does() {
    let origin = Origin::start(|seen| match seen.target.starts_with("/broken") {
        true => Reply::reset(),
        false => Reply::with("private, no-store", "sunny")
            .header("set-cookie", "v=1")
            .header("refresh", "0; url=/in?next=%2F%3Fappid%3Dhunter2%2526id")
            .header("link", &format!("<{}>; rel=self", seen.target)),
    })
    .await;
    let paid = Recipe::run("weather", &origin).await;
    let [one, other] = &paid.nodes[..] else { unreachable!() };
    let first = one.get("/weather/now?b=2&appid=mine&a=1").header("x-api-key", "mine").await;
    assert_eq!(
        (first.header("link").as_str(), first.header("set-cookie").as_str()),
        ("</now?a=1&b=2>; rel=self", "")
    );
    assert_eq!((other.get("/weather/now?a=1&b=2").await.text(), origin.count()), ("sunny", 1));
    assert_eq!(origin.last().target, "/now?a=1&b=2&appid=hunter2%26id");
    let signed_in = |path| other.get(path).header("authorization", "own").header("cookie", "s=1");
    assert!(signed_in("/weather/now?a=1&b=2").await.is_hit());
    signed_in("/weather/later").await;
    assert_eq!([origin.last().header("authorization"), origin.last().header("cookie")], ["", ""]);

    let refused = one.request("DELETE", "/weather/now").await;
    assert_eq!((refused.status, refused.header("allow").as_str()), (405, "GET, HEAD"));
    assert_eq!(
        one.get("/weather/now").header("x-http-method-override", "DELETE").await.status,
        405
    );
    let failed = one.get("/weather/broken").await;
    assert!(failed.status == 502 && !failed.text().contains("hunter2"));
    crate::hot_keys::pin(one, "/weather/pinned", "1h").await;
    eventually("the pin is stored", async || {
        crate::hot_keys::is_pinned(other, "/weather/pinned").await
    })
    .await;
    let job = one
        .admin("POST", "/v1/warm")
        .text("/weather/warmed\n/weather/broken-too")
        .await
        .header("location");
    assert_eq!(crate::warming::ended(other, &job).await["stored"], 1);
    assert!(origin.seen().iter().all(|seen| seen.header("x-api-key") == "hunter2-key"
        && seen.target.ends_with("appid=hunter2%26id")));
    paid.assert_nowhere("hunter2", "/weather/now?a=1&b=2", &[]).await;
}

#[tokio::test]
async fn tenants_are_kept_apart_purged_in_one_call_and_given_cors_headers() {
    let origin = Origin::start(|seen| match seen.target.as_str() {
        "/broken" => Reply::reset(),
        _ => Reply::status(200, seen.number).header("access-control-allow-origin", "*"),
    })
    .await;
    let app = Recipe::run("app", &origin).await;
    let [one, other] = &app.nodes[..] else { unreachable!() };
    let callers = [
        ("acme", "Bearer hunter2-a"),
        ("acme", "Bearer hunter2-b"),
        ("zenith", "Bearer hunter2-c"),
    ];
    let bodies = async |node: &Levee| {
        let mut bodies = String::new();
        for (tenant, token) in callers {
            bodies += node
                .get("/me")
                .header("x-tenant-id", tenant)
                .header("authorization", token)
                .await
                .text();
        }
        bodies
    };
    assert_eq!([bodies(one).await, bodies(other).await], ["123", "123"]);
    one.purge(json!({ "tags": ["token:Bearer hunter2-b"] })).await;
    assert_eq!(bodies(other).await, "143");
    one.purge(json!({ "tags": ["tenant:acme"] })).await;
    assert_eq!(bodies(other).await, "563");

    let from = |site: &str, method, path| one.request(method, path).header("origin", site);
    let site = "https://app.example.com";
    let preflight = from(site, "OPTIONS", "/me")
        .header("access-control-request-method", "PUT")
        .header("access-control-request-headers", "authorization")
        .await;
    assert_eq!(
        (
            preflight.status,
            preflight.header("access-control-allow-headers").as_str(),
            origin.count()
        ),
        (204, "authorization", 6)
    );
    for got in [
        preflight,
        from(site, "GET", "/open").await,
        from(site, "GET", "/open").await,
        from(site, "GET", "/broken").await,
    ] {
        assert_eq!(
            [
                got.header("access-control-allow-origin"),
                got.header("access-control-allow-credentials")
            ],
            [site, "true"]
        );
        assert!(got.header("vary").contains("origin"));
    }
    let stranger = from("https://other.example", "GET", "/open").await;
    assert_eq!(
        (stranger.is_hit(), stranger.header("access-control-allow-origin").as_str()),
        (true, "")
    );
    app.assert_nowhere("hunter2", "/me", &["authorization: Bearer hunter2-a", "x-tenant-id: acme"])
        .await;
}

#[tokio::test]
async fn an_error_inside_a_200_never_replaces_a_good_copy_and_a_404_is_kept_briefly() {
    let (origin, failing) = Origin::gated(|seen, failing| {
        let body = match seen.target.as_str() {
            "/html" => "<p>\"code\": 500</p>",
            "/missing" => r#"{"code": 404}"#,
            _ if failing.is_open() => r#"{"code": 500}"#,
            _ => r#"{"code": 0}"#,
        };
        Reply::with("max-age=600", "")
            .bytes(Coding::Gzip.encode(body.as_bytes()).unwrap())
            .header("content-encoding", "gzip")
    })
    .await;
    let legacy = Recipe::run("legacy", &origin).await;
    let [one, other] = &legacy.nodes[..] else { unreachable!() };
    for path in ["/good", "/missing", "/html"] {
        one.get(path).await;
        one.has_in_l2(path, &[]).await;
    }
    let missing = other.get("/missing").await;
    assert_eq!(
        (missing.status, missing.text(), missing.ttl() < 5),
        (200, r#"{"code": 404}"#, true)
    );
    assert!(other.get("/html").await.ttl() > 500);
    failing.open();
    one.purge(json!({ "urls": ["/good"], "soft": true })).await;
    for node in [one, other] {
        assert_eq!(node.get("/good").await.text(), r#"{"code": 0}"#);
    }
    let cold = one.get("/cold").header("accept-encoding", "gzip").await;
    assert_eq!(
        (cold.status, Coding::Gzip.decode(&cold.body, 99).unwrap()),
        (200, br#"{"code": 500}"#.into())
    );
    assert_eq!(one.explain("/cold", &[]).await["stored"], false);
    assert_eq!(one.metric(&["levee_origin_calls_total", "failure"]).await, 2.0);
    assert_eq!(other.metric(&["levee_not_found_total", "legacy"]).await, 1.0);
}

#[tokio::test]
async fn every_configuration_in_the_manual_and_in_deploy_passes_the_check() {
    let pages = std::fs::read_dir("docs")
        .unwrap()
        .map(|page| page.unwrap().path())
        .chain(["README.md".into()]);
    let pages: Vec<_> = pages
        .filter(|page| page.extension().is_some_and(|end| end == "md"))
        .map(|page| std::fs::read_to_string(page).unwrap())
        .collect();
    let configurations: Vec<_> = pages
        .iter()
        .flat_map(|page| toml_blocks(page))
        .chain([include_str!("../../deploy/compose/levee.toml")])
        .collect();
    assert!(configurations.len() > 5);
    let home = tempfile::tempdir().unwrap();
    for toml in configurations {
        std::fs::write(home.path().join("levee.toml"), toml).unwrap();
        let checked = levee(home.path())
            .args(["check", "--config", "levee.toml"])
            .envs(SECRETS)
            .output()
            .unwrap();
        assert!(checked.status.success(), "{toml}\n{}", String::from_utf8_lossy(&checked.stderr));
    }
}

#[test]
fn the_manual_has_every_setting_metric_reason_and_alert() {
    let settings = ["mod", "origin", "route"]
        .map(|file| std::fs::read_to_string(format!("src/config/{file}.rs")).unwrap())
        .concat();
    let fields = settings
        .lines()
        .filter_map(|line| Some(line.strip_prefix("    pub ")?.split_once(": ")?.0));
    let manual = include_str!("../../docs/configuration.md");
    for field in fields.filter(|field| !field.contains(' ')) {
        assert!(
            ["`", ".", "["].iter().any(|before| manual.contains(&format!("{before}{field}"))),
            "{field}"
        );
    }
    for metric in levee::telemetry::Metrics::names() {
        assert!(include_str!("../../docs/operations.md").contains(metric), "{metric}");
    }
    for reason in levee::model::Reason::ALL {
        assert!(
            include_str!("../../docs/caching.md").contains(&format!("`{}", reason.name())),
            "{reason:?}"
        );
    }
    for alert in include_str!("../../deploy/prometheus/alerts.yml")
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert!(
            include_str!("../../docs/runbook.md").contains(&format!("## {alert}\n")),
            "{alert}"
        );
    }
}
