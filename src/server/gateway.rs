//! The proxy's handler: checking a request, giving it to the engine, and finishing its response.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{HeaderMap, Method, Request, StatusCode, Version, header};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use ipnet::IpNet;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::client_limit::ClientLimit;
use super::cors::Cors;
use super::finishing::Finishing;
use super::handler::{Handled, Handler, Peer};
use super::head::{authority, check};
use crate::cache::{Answer, CacheRequest, Head, Kind};
use crate::config::{Config, ConfigError, Limits};
use crate::engine::Engine;
use crate::model::{Body, Error, Outcome, Response};
use crate::origin::Upload;
use crate::policy::{cookies, forwarding};
use crate::proxy;
use crate::routes::Routes;
use crate::telemetry::{Observers, RouteStats};

/// All that a reload replaces, so that a request sees one configuration throughout.
struct Front {
    routes: Arc<Routes>,
    /// By route.
    cors: Vec<Option<Cors>>,
    client_limit: Option<Arc<ClientLimit>>,
    trusted_proxies: Vec<IpNet>,
    limits: Limits,
    tls: Option<TlsAcceptor>,
}

impl Front {
    fn new(
        config: &Config,
        routes: Arc<Routes>,
        replaces: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        let running_limit = replaces.and_then(|front| front.client_limit.clone());
        Ok(Self {
            cors: routes.all().iter().map(|route| Cors::of(route)).collect(),
            client_limit: config.client_limit.as_ref().map(|settings| {
                let unchanged = running_limit.filter(|limit| limit.settings == *settings);
                unchanged.unwrap_or_else(|| Arc::new(ClientLimit::new(settings)))
            }),
            trusted_proxies: config.trusted_proxies.clone(),
            limits: config.limits.clone(),
            tls: config
                .tls
                .as_ref()
                .map(|tls| tls.server_config())
                .transpose()?
                .map(|tls| Arc::new(tls).into()),
            routes,
        })
    }
}

pub struct Gateway {
    engine: Arc<Engine>,
    front: ArcSwap<Front>,
    observers: Option<Arc<Observers>>,
    /// For requests that never reach a route.
    unrouted: Arc<RouteStats>,
}

impl Gateway {
    pub fn new(engine: Arc<Engine>, config: &Config) -> Result<Self, ConfigError> {
        Ok(Self {
            front: ArcSwap::from_pointee(Front::new(config, engine.routes(), None)?),
            observers: Observers::new(config, &engine.metrics)?,
            unrouted: engine.route_stats.of("(none)"),
            engine,
        })
    }

    /// Changes nothing unless all of `config` can be used.
    pub fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        let routes = self.engine.build_routes(config)?;
        let front = Front::new(config, routes.clone(), Some(&self.front.load()))?;
        self.engine.install(routes);
        self.front.store(Arc::new(front));
        Ok(())
    }

    pub fn limits(&self) -> Limits {
        self.front.load().limits.clone()
    }

    /// Keeps the client limit's memory in bounds for as long as it is polled.
    pub async fn run(&self) {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            if let Some(limit) = self.front.load_full().client_limit.clone() {
                let _ = tokio::task::spawn_blocking(move || limit.prune()).await;
            }
        }
    }

    fn dispatch(
        &self,
        request: CacheRequest,
        upload: Option<Upload>,
        upgrade: Option<OnUpgrade>,
        finishing: Finishing,
    ) -> Handled {
        let Engine { cache, upstream, routes, .. } = &*self.engine;
        match (upgrade, request.kind) {
            (Some(client), _) => {
                let upstream = upstream.clone();
                finishing.later(request, |request| proxy::upgrade(upstream, request, client))
            }
            (None, Kind::Pass(reason)) => {
                let upstream = upstream.clone();
                finishing
                    .later(request, move |request| proxy::relay(upstream, request, upload, reason))
            }
            (None, Kind::Write) => {
                let (upstream, routes) = (upstream.clone(), routes.clone());
                finishing.later(request, |request| proxy::write(upstream, routes, request, upload))
            }
            (None, Kind::Read) => match cache.hit(&request, cache.clock.at(finishing.started)) {
                Ok(answer) => finishing.now(answer, &request.route.stats),
                Err(lookup) => {
                    let cache = cache.clone();
                    finishing.later(request, |request| cache.miss(request, lookup))
                }
            },
        }
    }
}

impl Handler for Arc<Gateway> {
    fn handle(&self, request: Request<Incoming>, peer: Peer) -> Handled {
        let mut finishing = Finishing {
            started: Instant::now(),
            is_head: request.method() == Method::HEAD,
            cors: None,
            observed: None,
        };
        let front = self.front.load();
        let (mut parts, body) = request.into_parts();
        let is_websocket = !parts.extensions.is_empty()
            && forwarding::wants_websocket(&parts.method, &parts.headers);
        let upgrade = if is_websocket { parts.extensions.remove() } else { None };
        let checked = check(&parts, &front.limits);
        let trusted = &front.trusted_proxies;
        forwarding::clean_request(
            &mut parts.headers,
            trusted.iter().any(|net| net.contains(&peer.address)),
        );
        if parts.version == Version::HTTP_2 {
            cookies::join_lines(&mut parts.headers);
        }
        let client =
            |request: &HeaderMap| forwarding::client_address(request, peer.address, trusted);
        finishing.observed = self
            .observers
            .as_ref()
            .map(|observers| observers.begin(client(&parts.headers), &mut parts));

        let has_body = !body.is_end_stream();
        let asked = checked.and_then(|host| {
            CacheRequest::new(
                &front.routes,
                Head {
                    authority: &authority(&parts.uri, host.as_ref(), parts.version)?,
                    method: parts.method,
                    version: parts.version,
                    https: peer.https,
                    path: parts.uri.path(),
                    query: parts.uri.query(),
                    headers: parts.headers,
                    has_body,
                    peer: Some(peer.address),
                },
            )
        });
        let request = match asked {
            Ok(request) => request,
            Err(error) => return finishing.now(Answer::error(error, None), &self.unrouted),
        };
        if let Some(observed) = &mut finishing.observed {
            observed.request.route = Some(request.route.settings.name.clone());
        }
        if let Some(cors) = &front.cors[request.route.index] {
            finishing.cors = Some(Box::new(cors.headers_for(&request.method, &request.headers)));
            if Cors::is_preflight(&request.method, &request.headers) {
                return finishing.now(preflight(), &request.route.stats);
            }
        }
        let limited = front
            .client_limit
            .as_ref()
            .and_then(|limit| limit.check(&request.headers, || client(&request.headers)).err());
        match limited.map(|error| Answer::error(error, None)).or_else(|| refuse_method(&request)) {
            Some(refusal) => finishing.now(refusal, &request.route.stats),
            None => {
                let upload = has_body.then(|| Upload::new(body, front.limits.body_timeout));
                self.dispatch(request, upload, upgrade, finishing)
            }
        }
    }

    fn connection_settings(&self) -> (Limits, Option<TlsAcceptor>) {
        let front = self.front.load();
        (front.limits.clone(), front.tls.clone())
    }
}

fn preflight() -> Answer {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = StatusCode::NO_CONTENT;
    Answer::new(response, Outcome::Preflight, false)
}

fn refuse_method(request: &CacheRequest) -> Option<Answer> {
    let allowed = request.route.methods.as_ref().filter(|allowed| {
        !allowed.contains(&request.method) || forwarding::has_override(&request.headers)
    })?;
    let mut refusal = Answer::error(Error::MethodNotAllowed, None);
    let names: Vec<_> = allowed.iter().map(Method::as_str).collect();
    refusal.response.headers_mut().insert(header::ALLOW, names.join(", ").try_into().ok()?);
    Some(refusal)
}
