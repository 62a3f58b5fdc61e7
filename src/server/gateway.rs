//! The proxy's handler: checking a request, giving it to the engine, and finishing its response.

use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use http::{HeaderMap, Method, Request, StatusCode, Version, header};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use ipnet::IpNet;
use tokio_rustls::TlsAcceptor;

use super::client_limit::ClientLimit;
use super::cors::Cors;
use super::finishing::Finishing;
use super::head::{authority, check};
use super::{Handled, Handler, Peer};
use crate::cache::{Answer, CacheRequest, Engine, Head, Routes};
use crate::config::{Config, ConfigError, Limits};
use crate::model::{Body, Error, Outcome, Response, time};
use crate::origin::Upload;
use crate::policy::{cookies, forwarding};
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
            unrouted: engine.metrics.route("(none)"),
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
        front: &Front,
        ask: CacheRequest,
        body: Incoming,
        upgrade: Option<OnUpgrade>,
        finishing: Finishing,
    ) -> Handled {
        let upload = (!body.is_end_stream()).then(|| Upload::new(body, front.limits.body_timeout));
        let engine = || self.engine.clone();
        if let Some(client) = upgrade {
            let engine = engine();
            return finishing.later(ask, |ask| engine.upgrade(ask, client));
        }
        if upload.is_some() || !ask.is_cacheable() {
            let engine = engine();
            return finishing.later(ask, |ask| engine.pass(ask, upload));
        }
        match self.engine.hit(&ask, time::at(finishing.started.into())) {
            Ok(answer) => finishing.now(answer, &ask.route.stats),
            Err(search) => {
                let engine = engine();
                finishing.later(ask, |ask| engine.miss(ask, search))
            }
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
        let upgrade = match parts.extensions.is_empty() {
            true => None,
            false => parts
                .extensions
                .remove()
                .filter(|_| forwarding::wants_websocket(&parts.method, &parts.headers)),
        };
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

        let asked = checked.and_then(|host| {
            front.routes.ask(Head {
                authority: &authority(&parts.uri, host.as_ref(), parts.version)?,
                method: parts.method,
                version: parts.version,
                https: peer.https,
                path: parts.uri.path(),
                query: parts.uri.query(),
                headers: parts.headers,
                peer: Some(peer.address),
            })
        });
        let ask = match asked {
            Ok(ask) => ask,
            Err(error) => return finishing.now(Answer::error(error, None), &self.unrouted),
        };
        if let Some(observed) = &mut finishing.observed {
            observed.route = Some(ask.route.settings.name.clone());
        }
        if let Some(cors) = &front.cors[ask.route.index] {
            finishing.cors = Some(Box::new(cors.headers_for(&ask.method, &ask.headers)));
            if Cors::is_preflight(&ask.method, &ask.headers) {
                return finishing.now(preflight(), &ask.route.stats);
            }
        }
        let limited = front
            .client_limit
            .as_ref()
            .and_then(|limit| limit.check(&ask.headers, || client(&ask.headers)).err());
        match limited.map(|error| Answer::error(error, None)).or_else(|| refuse_method(&ask)) {
            Some(refusal) => finishing.now(refusal, &ask.route.stats),
            None => self.dispatch(&front, ask, body, upgrade, finishing),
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

fn refuse_method(ask: &CacheRequest) -> Option<Answer> {
    let allowed = ask.route.methods.as_ref().filter(|allowed| {
        !allowed.contains(&ask.method) || forwarding::has_override(&ask.headers)
    })?;
    let mut refusal = Answer::error(Error::MethodNotAllowed, None);
    let names: Vec<_> = allowed.iter().map(Method::as_str).collect();
    refusal.response.headers_mut().insert(header::ALLOW, names.join(", ").try_into().ok()?);
    Some(refusal)
}
