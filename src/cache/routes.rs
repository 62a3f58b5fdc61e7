//! The configured routes, in the form that requests use them.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::Method;

use super::{Engine, fingerprint};
use crate::config::{self, Config, ConfigError};
use crate::guard::Guard;
use crate::model::mark;
use crate::origin::{Endpoint, Origin};
use crate::policy::caller::{HeaderRules, Keyed};
use crate::policy::routing::Table;
use crate::policy::storage::Rules;
use crate::policy::url::QueryRules;
use crate::telemetry::RouteStats;

pub struct Route {
    /// Its place in the configuration.
    pub index: usize,
    pub settings: config::Route,
    pub stats: Arc<RouteStats>,
    pub endpoint: Endpoint,
    pub guard: Option<Arc<Guard>>,
    /// Nothing if every method is allowed.
    pub methods: Option<Vec<Method>>,
    pub(super) mark: u64,
    /// Starts each of its keys, and changes whenever what a key means does.
    pub(super) fingerprint: u64,
    /// By [`Keyed`].
    pub(super) rules: [Rules; 3],
    pub(super) headers: HeaderRules,
    pub(super) queries: QueryRules,
    /// This route alone, to find a path's parameters again on the rare paths that need them.
    own_path: Table,
}

impl Route {
    pub(super) fn max_body(&self) -> usize {
        self.settings.max_body.as_u64() as usize
    }

    pub(super) fn with_parameters<T: Default>(
        &self,
        path: &str,
        read: impl FnOnce(&matchit::Params) -> T,
    ) -> T {
        self.own_path.find("", path).map(|found| read(&found.params)).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Routes {
    pub(super) table: Table,
    routes: Vec<Arc<Route>>,
    origins: BTreeMap<String, Arc<Origin>>,
}

impl Routes {
    pub fn all(&self) -> &[Arc<Route>] {
        &self.routes
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.iter().find(|route| route.settings.name == name)
    }

    pub fn origins(&self) -> impl Iterator<Item = &Arc<Origin>> {
        self.origins.values()
    }

    /// Every route that answers `path` on some host, or on the one given, with that host.
    pub(super) fn serving<'a>(
        &'a self,
        authority: Option<&'a str>,
        path: &str,
    ) -> Vec<(&'a str, &'a Arc<Route>)> {
        let hosts: Vec<&str> = match authority {
            Some(authority) => vec![authority],
            None => std::iter::once("").chain(self.table.hosts()).collect(),
        };
        let found = hosts
            .into_iter()
            .filter_map(|host| Some((host, &self.routes[*self.table.find(host, path)?.value])));
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(|(_, route)| route.index);
        found.dedup_by_key(|(_, route)| route.index);
        found
    }
}

impl Engine {
    /// Origins whose settings have not changed carry over, with their connections and breakers.
    pub fn build_routes(&self, config: &Config) -> Result<Arc<Routes>, ConfigError> {
        let (running, threads) = (self.routes(), config.threads());
        let mut origins = BTreeMap::new();
        for (name, settings) in &config.origins {
            // A private CA's file is read again, since it may have been replaced.
            let unchanged =
                |origin: &&Arc<Origin>| origin.settings == *settings && settings.ca_file.is_none();
            let origin = match running.origins.get(name).filter(unchanged) {
                Some(origin) => origin.clone(),
                None => Arc::new(Origin::new(
                    name,
                    settings,
                    threads,
                    self.store.clone(),
                    &self.metrics,
                )?),
            };
            origins.insert(name.clone(), origin);
        }
        let routes = config.routes.iter().enumerate().map(|(index, settings)| {
            let replaces = running.named(&settings.name).map(Arc::as_ref);
            Arc::new(self.build_route(config, index, origins[&settings.origin].clone(), replaces))
        });
        let paths = config.routes.iter().map(|route| (route.host.as_deref(), route.path.as_str()));
        let table = Table::new(paths)
            .map_err(|(index, error)| ConfigError::at(&format!("routes[{index}].path"), error))?;
        Ok(Arc::new(Routes { table, routes: routes.collect(), origins }))
    }

    fn build_route(
        &self,
        config: &Config,
        index: usize,
        origin: Arc<Origin>,
        replaces: Option<&Route>,
    ) -> Route {
        let settings = &config.routes[index];
        let old_guard = replaces.and_then(|route| route.guard.as_deref());
        let headers = settings.header_rules(config, &origin.settings);
        Route {
            index,
            stats: self.metrics.route(&settings.name),
            guard: Guard::new(settings, &origin, &self.store, &self.metrics, old_guard)
                .map(Arc::new),
            methods: settings.allowed_methods(&origin.settings),
            mark: mark::route(&settings.name),
            fingerprint: fingerprint::of_route(settings, &origin.settings, &headers),
            rules: [Keyed::Nobody, Keyed::Tenant, Keyed::Caller]
                .map(|keyed| settings.storage_rules(&headers, keyed)),
            queries: settings.query_rules(&origin.settings),
            own_path: Table::new(std::iter::once((None, settings.path.as_str())))
                .unwrap_or_default(),
            endpoint: Endpoint::new(
                settings,
                origin,
                self.buffers.clone(),
                replaces.map(|route| &route.endpoint),
            ),
            settings: settings.clone(),
            headers,
        }
    }
}
