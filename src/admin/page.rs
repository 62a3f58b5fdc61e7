//! The status page. It holds no data, and asks for the token to call the API with.

use axum::Router;
use axum::routing::get;
use http::header;

/// Nothing but its own three files may run or load, whatever text the API gives it.
const POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let files = [
        ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
        ("/page.css", "text/css", include_str!("page/page.css")),
        ("/page.js", "text/javascript", include_str!("page/page.js")),
    ];
    files.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let headers =
            [(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, POLICY)];
        router.route(path, get(async move || (headers, text)))
    })
}
