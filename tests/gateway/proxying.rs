//! What the origin is sent, over which protocols, and what comes back.

use http_body_util::{BodyExt, Empty};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::support::*;

#[tokio::test]
async fn the_origin_gets_proxy_headers_and_no_claims_from_an_untrusted_client() {
    let origin = Origin::start(|_| {
        Reply::fresh("")
            .header("connection", "x-hop")
            .header("x-hop", "1")
            .header("surrogate-key", "t")
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    let claims = ["x-forwarded-for", "x-forwarded-host", "forwarded", "proxy-authorization", "te"];
    let request =
        claims.into_iter().fold(levee.get("/a"), |request, name| request.header(name, "claimed"));
    let got = request.header("traceparent", "00-1-2-01").await;
    let seen = origin.last();
    assert!(seen.headers.values().all(|value| value != "claimed"), "{seen:?}");
    assert_eq!(
        [seen.header("x-forwarded-for"), seen.header("via"), seen.header("traceparent")],
        ["127.0.0.1", "1.1 levee", "00-1-2-01"]
    );
    assert_eq!(seen.header("x-request-id").len(), 32);
    assert_eq!(
        [got.header("x-hop"), got.header("surrogate-key"), got.header("via")],
        ["", "", "1.1 levee"]
    );
}

#[tokio::test]
async fn a_trusted_proxys_view_reaches_the_origin_only_where_it_is_keyed() {
    let origin = Origin::start(|seen| {
        Reply::fresh([seen.header("x-forwarded-proto"), seen.header("x-forwarded-host")].concat())
    })
    .await;
    let plain = "[[routes]]\nname = \"plain\"\npath = \"/plain\"\norigin = \"api\"";
    let levee = Setup::new(&origin)
        .top("trusted_proxies = [\"127.0.0.1\"]")
        .route("preserve_host = true")
        .route(plain)
        .start()
        .await;
    let via_proxy = |path| {
        levee
            .get(path)
            .header("x-forwarded-proto", "https")
            .header("x-forwarded-host", "shop.example")
            .header("x-forwarded-for", "192.0.2.1")
    };
    assert_eq!(via_proxy("/a").await.text(), "httpsshop.example");
    assert_eq!(origin.last().header("x-forwarded-for"), "192.0.2.1, 127.0.0.1");
    assert_eq!(levee.get("/a").await.text(), "httplevee.test");
    assert_eq!(via_proxy("/plain").await.text(), "");
}

#[tokio::test]
async fn key_settings_make_one_entry_of_requests_that_mean_the_same() {
    let origin =
        Origin::start(|seen| Reply::status(200, &seen.target).header("location", "/next")).await;
    let route = "ttl = 600\nstrip_prefix = \"/v1\"\nkey = { ignore_query = [\"utm_*\"], sort_query = true, ignore_headers = [\"X-App-*\"] }";
    let levee = Setup::new(&origin).path("/v1/{*rest}").route(route).start().await;
    let first = levee.get("/v1/a?b=2&utm_source=x&a=1").header("x-app-version", "9").await;
    assert_eq!((first.text(), first.header("location").as_str()), ("/a?a=1&b=2", "/v1/next"));
    assert!(levee.get("/v1/a?a=1&b=2").await.is_hit());
    levee.purge(json!({ "urls": ["/v1/a?b=2&a=1&utm_x"] })).await;
    assert!(!levee.get("/v1/a?a=1&b=2").await.is_hit());
}

#[tokio::test]
async fn a_private_authority_is_trusted_only_where_it_is_configured() {
    let authority = Authority::new();
    let origin = Origin::with_tls(authority.acceptor(), |_| Reply::fresh("secure")).await;
    let trusting =
        Setup::new(&origin).origin(&format!("ca_file = {:?}", authority.ca)).start().await;
    assert_eq!(trusting.get("/a").await.text(), "secure");
    assert_eq!(Setup::new(&origin).start().await.get("/a").await.status, 502);
}

async fn over_http2(
    method: &str,
    socket: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static,
) -> String {
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket))
            .await
            .unwrap();
    tokio::spawn(connection);
    let request = http::Request::builder()
        .method(method)
        .uri("https://levee.test/a")
        .header("cookie", "a=1")
        .header("cookie", "b=2");
    let response =
        sender.send_request(request.body(Empty::<bytes::Bytes>::new()).unwrap()).await.unwrap();
    String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap()
}

#[tokio::test]
async fn http2_works_in_the_clear_and_over_tls() {
    let origin = Origin::start(|seen| Reply::fresh(seen.header("cookie"))).await;
    let clear = Setup::new(&origin).start().await;
    assert_eq!(
        over_http2("GET", tokio::net::TcpStream::connect(clear.address).await.unwrap()).await,
        "a=1; b=2"
    );
    let authority = Authority::new();
    let secure = Setup::new(&origin).top(&authority.listener_toml()).start().await;
    assert_eq!(
        over_http2("GET", authority.connect(secure.address, "h2").await.unwrap()).await,
        "a=1; b=2"
    );
}

#[tokio::test]
async fn old_and_odd_requests_get_a_clear_answer() {
    let origin = Origin::start(|seen| Reply::fresh(&seen.target)).await;
    let levee = Setup::new(&origin).start().await;
    for (request, expected) in [
        ("GET /old HTTP/1.0\r\n", "\r\n\r\n/old"),
        ("GET http://other.example/abs HTTP/1.1\r\nhost: a\r\n", "\r\n\r\n/abs"),
        ("GET / HTTP/1.1\r\n", "bad-host"),
        ("GET / HTTP/1.1\r\nhost: a\r\nhost: b\r\n", "bad-host"),
        ("GET / HTTP/1.1\r\nhost: a/b\r\n", "bad-host"),
        ("CONNECT a:1 HTTP/1.1\r\nhost: a\r\n", "bad-target"),
    ] {
        let answer =
            raw(levee.address, format!("{request}connection: close\r\n\r\n").as_bytes()).await;
        assert!(answer.contains(expected), "{request}: {answer}");
    }
}

#[tokio::test]
async fn a_gateway_that_is_its_own_origin_says_so() {
    let address = format!("127.0.0.1:{}", free_port());
    let setup = Setup::at(&format!("\"http://{address}\"")).route("cache = false");
    let levee =
        Levee::start(&setup.to_toml().replace("[origins", "\n[origins"), &[("LISTEN", &address)])
            .await;
    assert_eq!(levee.get("/a").await.status, 508);
}

#[tokio::test]
async fn a_head_over_http2_gets_no_body_even_with_an_error() {
    let origin =
        Origin::start(
            |seen| if seen.number == 1 { Reply::status(500, "page") } else { Reply::reset() },
        )
        .await;
    let levee = Setup::new(&origin).start().await;
    for _ in 0..2 {
        assert_eq!(
            over_http2("HEAD", tokio::net::TcpStream::connect(levee.address).await.unwrap()).await,
            ""
        );
    }
}
