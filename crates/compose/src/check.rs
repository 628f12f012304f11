//! What must hold of a whole project, and which of its keys a VM cannot honour.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::load::{Project, Remark, entries, items, place};
use crate::model::Service;
use crate::schema::{FILE, Shape};

const MOST_SERVICES: usize = 1000;

impl Project {
    /// The file, the line and the key, for the start of a message.
    pub fn at(&self, key: &[&str]) -> String {
        place(&self.places, key)
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.model.services.len() <= MOST_SERVICES,
            "a project has at most {MOST_SERVICES} services"
        );
        for name in &self.enabled {
            self.check_service(name, &self.model.services[name])?;
        }
        self.with_needs(&self.enabled).map(drop)
    }

    fn check_service(&self, name: &str, service: &Service) -> Result<()> {
        let at = |key| self.at(&["services", name, key]);
        ensure!(
            service.image.is_some() || service.build.is_some(),
            "{}: it has neither image nor build",
            self.at(&["services", name])
        );
        ensure!(
            service.network_mode.is_none() || service.networks.is_empty(),
            "{}: it cannot have `networks` too",
            at("network_mode")
        );
        let replicas = service.deploy.replicas;
        ensure!(
            replicas.zip(service.scale).is_none_or(|(a, b)| a == b),
            "{}: it differs from deploy.replicas",
            at("scale")
        );
        for (kind, used) in self.resources_of(name) {
            ensure!(
                self.content[kind].get(used).is_some(),
                "{}: {used} is not among the `{kind}` at the top",
                at(kind)
            );
        }
        for (other, need) in &service.depends_on {
            let at = self.at(&["services", name, "depends_on", other]);
            ensure!(self.model.services.contains_key(other), "{at}: there is no service {other}");
            ensure!(
                !need.required || self.enabled.contains(other),
                "{at}: no profile of {other} is on"
            );
        }
        Ok(())
    }

    /// The kind and the key of each network, volume, secret and config that a service names.
    pub(crate) fn resources_of(&self, service: &str) -> Vec<(&'static str, &str)> {
        let service = &self.content["services"][service];
        let lists = [
            ("volumes", &service["volumes"]),
            ("secrets", &service["secrets"]),
            ("secrets", &service["build"]["secrets"]),
            ("configs", &service["configs"]),
        ];
        let sources = lists.into_iter().flat_map(|(kind, list)| {
            let named = items(list).filter(move |it| kind != "volumes" || it["type"] == "volume");
            named.filter_map(move |it| Some((kind, it["source"].as_str()?)))
        });
        sources
            .chain(entries(&service["networks"]).map(|(name, _)| ("networks", &**name)))
            .collect()
    }

    /// `names` and the enabled services that they depend on, each after those that it needs.
    pub fn with_needs<'a>(
        &'a self,
        names: impl IntoIterator<Item = &'a String>,
    ) -> Result<Vec<&'a String>> {
        let (mut order, mut done) = (Vec::new(), BTreeSet::new());
        names
            .into_iter()
            .try_for_each(|name| self.visit(name, &mut Vec::new(), &mut done, &mut order))?;
        Ok(order)
    }

    fn visit<'a>(
        &'a self,
        name: &'a String,
        way: &mut Vec<&'a str>,
        done: &mut BTreeSet<&'a String>,
        order: &mut Vec<&'a String>,
    ) -> Result<()> {
        if let Some(start) = way.iter().position(|it| it == name) {
            let at = self.at(&["services", way[way.len() - 1], "depends_on"]);
            bail!("{at}: these depend on each other: {} -> {name}", way[start..].join(" -> "));
        }
        if done.insert(name) {
            way.push(name);
            let service = self
                .model
                .services
                .get(name)
                .with_context(|| format!("there is no service {name}"))?;
            for other in service.depends_on.keys().filter(|other| self.enabled.contains(*other)) {
                self.visit(other, way, done, order)?;
            }
            way.pop();
            order.push(name);
        }
        Ok(())
    }

    /// On these services, and on all that they name.
    pub fn remarks(&self, services: &[&String]) -> Vec<Remark> {
        let mut keys = BTreeSet::from_iter(services.iter().map(|name| ("services", &***name)));
        keys.extend(services.iter().flat_map(|name| self.resources_of(name)));
        let unset = self
            .unset
            .iter()
            .map(|name| format!("the variable {name} is not set, and is taken for empty"));
        let mut remarks = Vec::from_iter(unset.map(|text| Remark { text, is_fatal: false }));
        for (kind, name) in keys {
            let shape = FILE.of_key(kind).and_then(|it| it.of_key(name)).unwrap_or(&Shape::Any);
            self.remark(&self.content[kind][name], shape, &[kind, name], &mut remarks);
        }
        for (key, value) in entries(&self.content) {
            let shape = FILE.of_key(key).filter(|shape| matches!(shape, Shape::Impossible(..)));
            shape.into_iter().for_each(|shape| self.remark(value, shape, &[key], &mut remarks));
        }
        remarks
    }

    fn remark(&self, value: &Value, shape: &Shape, key: &[&str], remarks: &mut Vec<Remark>) {
        match (shape, shape.core()) {
            _ if value.as_object().is_some_and(|entries| entries.is_empty()) => {}
            (Shape::Idle(reason, _), _) => remarks.push(Remark {
                text: format!("{} has no effect: {reason}", self.at(key)),
                is_fatal: false,
            }),
            (Shape::Impossible(reason, _), _) => remarks.push(Remark {
                text: format!("{} is not supported: {reason}", self.at(key)),
                is_fatal: true,
            }),
            (_, Shape::List(inner, _)) => {
                items(value).for_each(|item| self.remark(item, inner, key, remarks))
            }
            _ => {
                for (name, value) in entries(value) {
                    shape
                        .of_key(name)
                        .into_iter()
                        .for_each(|it| self.remark(value, it, &[key, &[name]].concat(), remarks));
                }
            }
        }
    }
}
