//! CORS for a route, worked out by tower-http and put on every response, whatever made it.

use std::convert::Infallible;
use std::future::{Ready, ready};

use futures_util::FutureExt;
use http::{HeaderMap, Method, Request, header};
use tower::util::ServiceFn;
use tower::{Layer, Service, service_fn};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::model::CACHE_STATUS;
use crate::policy::fields;
use crate::routes::Route;

type Blank = fn(Request<()>) -> Ready<Result<http::Response<()>, Infallible>>;

/// The layer around a service that answers at once with nothing, so that what comes out is only
/// the CORS headers, and a hit need not become a future to get them.
pub struct Cors(tower_http::cors::Cors<ServiceFn<Blank>>);

impl Cors {
    pub fn of(route: &Route) -> Option<Self> {
        let settings = route.settings.cors.as_ref()?;
        let any_origin = settings.origins.iter().any(|origin| origin == "*");
        let exposed = [CACHE_STATUS, header::RETRY_AFTER];
        let mut layer = CorsLayer::new()
            .allow_origin(if any_origin {
                AllowOrigin::any()
            } else {
                AllowOrigin::list(settings.origins.clone())
            })
            .allow_credentials(settings.credentials)
            .allow_methods(
                route.methods.clone().map_or_else(AllowMethods::mirror_request, AllowMethods::list),
            )
            .allow_headers(
                (settings.headers.clone().filter(|names| !names.iter().any(|name| name == "*")))
                    .map_or_else(AllowHeaders::mirror_request, AllowHeaders::list),
            )
            .expose_headers(
                settings.expose_headers.iter().cloned().chain(exposed).collect::<Vec<_>>(),
            );
        if let Some(max_age) = settings.max_age {
            layer = layer.max_age(max_age);
        }
        let blank: Blank = |_| ready(Ok(http::Response::new(())));
        Some(Self(layer.layer(service_fn(blank))))
    }

    pub fn is_preflight(method: &Method, request: &HeaderMap) -> bool {
        method == Method::OPTIONS
            && request.contains_key(header::ORIGIN)
            && request.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    }

    pub fn headers_for(&self, method: &Method, request: &HeaderMap) -> HeaderMap {
        let mut question = Request::new(());
        // tower-http takes any OPTIONS for a preflight.
        if Self::is_preflight(method, request) {
            (*question.method_mut(), *question.headers_mut()) = (Method::OPTIONS, request.clone());
        } else if let Some(origin) = request.get(header::ORIGIN) {
            question.headers_mut().insert(header::ORIGIN, origin.clone());
        }
        let answer = self.0.clone().call(question).now_or_never();
        answer.and_then(Result::ok).map(|answer| answer.into_parts().0.headers).unwrap_or_default()
    }

    /// The route's settings take the place of whatever the origin said.
    pub fn apply(cors: &HeaderMap, response: &mut HeaderMap) {
        fields::remove_where(response, |name| name.as_str().starts_with("access-control-"));
        for (name, value) in cors {
            response.append(name, value.clone());
        }
    }
}
