//! Merges a project's files, with all that they include and extend, and fills in the defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::dotenv::Dotenv;
use crate::interpolate::Interpolator;
use crate::merge::{drop_key, merged};
use crate::model::Model;
use crate::read::{Document, Key, Reader, absolute};
use crate::schema::FILE;
use crate::sources::{Sources, with_env_files};
use crate::{Variables, yaml};

/// Counted each time that one is included or extended.
const MOST_FILES: usize = 1000;
const LONGEST_CHAIN: usize = 64;
pub const RESOURCES: [&str; 4] = ["networks", "volumes", "secrets", "configs"];

pub struct Project {
    pub name: String,
    pub files: Vec<PathBuf>,
    /// With the services of every profile.
    pub model: Model,
    /// Those of the profiles that are on.
    pub enabled: BTreeSet<String>,
    pub variables: Variables,
    /// Variables that were taken for empty.
    pub(crate) unset: BTreeSet<String>,
    pub(crate) content: Value,
    pub(crate) places: BTreeMap<Key, (PathBuf, usize)>,
}

/// A key that has no effect on a VM.
pub struct Remark {
    pub text: String,
    /// Whether the result would differ without it.
    pub is_fatal: bool,
}

struct Loader<'a> {
    interpolator: &'a Interpolator,
    places: BTreeMap<Key, (PathBuf, usize)>,
    files_read: usize,
    /// The files that are being included, and the services that are being extended.
    chain: Vec<(PathBuf, String)>,
    extended: BTreeMap<PathBuf, Document>,
}

/// The file, the line and the key, for the start of a message.
pub fn place(places: &BTreeMap<Key, (PathBuf, usize)>, key: &[&str]) -> String {
    let key = Key::from_iter(key.iter().map(|&name| name.into()));
    let found = (0..=key.len()).rev().find_map(|end| places.get(&key[..end]));
    let place = found.map(|(file, line)| format!("{}: line {line}: ", file.display()));
    place.unwrap_or_default() + &key.join(".")
}

/// The entries of a mapping that may be missing.
pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn children<'a>(value: &'a mut Value, key: &str) -> Vec<&'a mut Value> {
    match value.get_mut(key) {
        Some(Value::Array(items)) => items.iter_mut().collect(),
        Some(Value::Object(entries)) => entries.values_mut().collect(),
        _ => Vec::new(),
    }
}

fn take(value: &mut Value, key: &str) -> Value {
    value.as_object_mut().and_then(|entries| entries.remove(key)).unwrap_or_default()
}

fn default(value: &mut Value, key: &str, usual: impl Into<Value>) {
    if value[key].is_null() {
        value[key] = usual.into();
    }
}

impl Document {
    fn laid_over(self, mut base: Value) -> Value {
        self.dropped.iter().for_each(|key| drop_key(&mut base, key));
        merged(base, self.content, &FILE)
    }
}

impl Loader<'_> {
    fn documents(
        &mut self,
        file: &Path,
        folder: &Path,
        variables: &Variables,
    ) -> Result<Vec<Document>> {
        self.files_read += 1;
        ensure!(
            self.files_read <= MOST_FILES,
            "it takes in more than the limit of {MOST_FILES} files"
        );
        let text = match &self.interpolator.only_text {
            Some(text) if self.files_read == 1 => text.clone(),
            _ => self.interpolator.check_readable(file).and_then(|()| yaml::read_text(file))?,
        };
        let nodes = yaml::parse(&text).with_context(|| file.display().to_string())?;
        let mut reader = Reader {
            file,
            folder,
            variables,
            interpolator: self.interpolator,
            places: &mut self.places,
        };
        nodes.into_iter().map(|node| reader.document(node)).collect()
    }

    fn chained<T>(
        &mut self,
        link: (&Path, &str),
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let link = (link.0.to_owned(), link.1.to_owned());
        ensure!(!self.chain.contains(&link), "it leads back to itself");
        ensure!(
            self.chain.len() < LONGEST_CHAIN,
            "the chain is longer than the limit of {LONGEST_CHAIN}"
        );
        self.chain.push(link);
        work(self).inspect(|_| _ = self.chain.pop())
    }

    fn model(&mut self, files: &[PathBuf], folder: &Path, variables: &Variables) -> Result<Value> {
        let mut whole = json!({});
        for file in files {
            for mut document in self.documents(file, folder, variables)? {
                let (own, mut included) = (document.clone(), json!({}));
                for (name, _) in
                    entries(&own.content["services"]).filter(|(_, it)| it["extends"].is_object())
                {
                    document.content["services"][name] =
                        self.service(file, &own, name, variables)?;
                }
                let at = place(&self.places, &["include"]);
                for include in items(&take(&mut document.content, "include")) {
                    let more =
                        self.chained((file, ""), |loader| loader.include(include, variables));
                    included = merged(included, more.context(at.clone())?, &FILE);
                }
                whole = document.laid_over(merged(whole, included, &FILE));
            }
        }
        for service in
            children(&mut whole, "services").into_iter().filter(|it| it["build"].is_object())
        {
            default(&mut service["build"], "context", folder.to_string_lossy());
        }
        Ok(whole)
    }

    fn include(&mut self, include: &Value, outer: &Variables) -> Result<Value> {
        let paths =
            |key| Vec::from_iter(items(&include[key]).filter_map(Value::as_str).map(PathBuf::from));
        let files = paths("path");
        let beside = files.first().and_then(|file| file.parent()).context("it has no path")?;
        let folder = include["project_directory"].as_str().map_or(beside, Path::new);
        let variables = with_env_files(outer, &paths("env_file"), folder, self.interpolator)?;
        let mut model = self.model(&files, folder, &variables)?;
        children(&mut model, "services")
            .into_iter()
            .for_each(|service| pass_on_variables(service, &variables));
        Ok(model)
    }

    /// A service of `document`, laid over the one that it extends.
    fn service(
        &mut self,
        file: &Path,
        document: &Document,
        name: &str,
        variables: &Variables,
    ) -> Result<Value> {
        let own = document.content["services"].get(name);
        let mut own =
            own.with_context(|| format!("{} has no service {name}", file.display()))?.clone();
        let (extends, at) =
            (take(&mut own, "extends"), place(&self.places, &["services", name, "extends"]));
        if extends.is_null() {
            return Ok(own);
        }
        let base = self.chained((file, name), |loader| {
            let base = extends["service"].as_str().context("it names no service")?;
            let Some(other) = extends["file"].as_str().map(Path::new) else {
                return loader.service(file, document, base, variables);
            };
            let known = loader.extended.get(other).cloned();
            let document = known.map_or_else(|| loader.aside(other, variables), Ok)?;
            loader.service(other, &document, base, variables)
        });
        let mut base = base.context(at)?;
        let own_keys =
            document.dropped.iter().filter(|key| key.len() > 2 && key[..2] == ["services", name]);
        own_keys.for_each(|key| drop_key(&mut base, &key[2..]));
        Ok(merged(
            base,
            own,
            FILE.of_key("services").and_then(|it| it.of_key(name)).context("no schema")?,
        ))
    }

    /// Reads a file whose services are not the project's. Its paths start in its own folder.
    fn aside(&mut self, file: &Path, variables: &Variables) -> Result<Document> {
        let places = std::mem::take(&mut self.places);
        let documents = self.documents(file, file.parent().unwrap_or(file), variables);
        self.places.extend(places);
        let document = documents?.into_iter().next().unwrap_or_default();
        self.extended.insert(file.into(), document.clone());
        Ok(document)
    }
}

/// A variable or a build's argument without a value takes the one that it has here.
fn pass_on_variables(service: &mut Value, variables: &Variables) {
    for pointer in ["/environment", "/build/args"] {
        let entries =
            service.pointer_mut(pointer).and_then(Value::as_object_mut).into_iter().flatten();
        entries
            .filter(|(_, value)| value.is_null())
            .for_each(|(name, value)| *value = variables.get(name).cloned().into());
    }
}

fn fill_in(service: &mut Value) {
    for key in ["command", "entrypoint"] {
        default(service, key, Value::Null);
    }
    if service["network_mode"].is_null() && entries(&service["networks"]).next().is_none() {
        service["networks"] = json!({ "default": null });
    }
    if service["pull_policy"] == "if_not_present" {
        service["pull_policy"] = "missing".into();
    }
    if let Some(build) = service.get_mut("build").filter(|it| it.is_object()) {
        if build["dockerfile_inline"].is_null() {
            default(build, "dockerfile", "Dockerfile");
        }
        build
            .get_mut("args")
            .and_then(Value::as_object_mut)
            .into_iter()
            .for_each(|it| it.retain(|_, value| !value.is_null()));
    }
    service.get_mut("deploy").into_iter().for_each(|it| {
        ["placement", "resources"].into_iter().for_each(|key| default(it, key, Map::new()))
    });
    children(service, "labels")
        .into_iter()
        .filter(|it| it.is_null())
        .for_each(|it| *it = "".into());
    for port in children(service, "ports") {
        default(port, "mode", "ingress");
        default(port, "protocol", "tcp");
    }
    for secret in children(service, "secrets") {
        default(
            secret,
            "target",
            format!("/run/secrets/{}", secret["source"].as_str().unwrap_or_default()),
        );
    }
    for target in
        children(service, "volumes").into_iter().filter_map(|mount| mount.get_mut("target"))
    {
        *target = absolute("".as_ref(), target.as_str().unwrap_or_default().as_ref())
            .to_string_lossy()
            .into();
    }
    for (key, restart) in [("links", true), ("volumes_from", false)] {
        for other in items(&service[key].clone()).filter_map(|it| it.as_str()?.split(':').next()) {
            default(&mut service["depends_on"], other, json!({ "restart": restart }));
        }
    }
    if let Some(other) =
        service["network_mode"].clone().as_str().and_then(|mode| mode.strip_prefix("service:"))
    {
        default(&mut service["depends_on"], other, json!({ "restart": true }));
    }
    for need in children(service, "depends_on") {
        default(need, "condition", "service_started");
        default(need, "required", true);
    }
    service
        .get_mut("extra_hosts")
        .and_then(Value::as_array_mut)
        .into_iter()
        .for_each(|it| it.sort_by_key(Value::to_string));
}

impl Sources {
    /// The `named` services are on whatever their profiles, and so are those profiles.
    pub fn load(self, named: &[String]) -> Result<Project> {
        let Self { name, files, folder, variables, mut profiles, interpolator } = self;
        let (places, files_read, chain, extended) = Default::default();
        let mut loader =
            Loader { interpolator: &interpolator, places, files_read, chain, extended };
        let (mut content, places) = (loader.model(&files, &folder, &variables)?, loader.places);
        ensure!(
            entries(&content["services"]).next().is_some(),
            "{} has no services",
            files[0].display()
        );
        take(&mut content, "version");
        content["name"] = name.clone().into();
        for wanted in named {
            let service = content["services"]
                .get(wanted)
                .with_context(|| format!("there is no service {wanted}"))?;
            profiles
                .extend(items(&service["profiles"]).filter_map(Value::as_str).map(String::from));
        }
        let (mut enabled, mut is_on_default) = (BTreeSet::new(), false);
        for (name, service) in content["services"].as_object_mut().into_iter().flatten() {
            let own = Vec::from_iter(items(&service["profiles"]));
            let is_on = own.is_empty()
                || own.iter().any(|&it| profiles.iter().any(|on| on == "*" || it == on));
            pass_on_variables(service, &variables);
            let files = take(service, "env_file");
            if is_on {
                let at = || place(&places, &["services", name, "env_file"]);
                add_env_files(service, &files, &variables, &interpolator).with_context(at)?;
                enabled.insert(name.clone());
            }
            fill_in(service);
            is_on_default |= service["networks"].get("default").is_some();
        }
        if is_on_default {
            default(&mut content["networks"], "default", Map::new());
        }
        for kind in RESOURCES {
            for (key, it) in
                content.get_mut(kind).and_then(Value::as_object_mut).into_iter().flatten()
            {
                default(
                    it,
                    "name",
                    if it["external"] == true { key.clone() } else { format!("{name}_{key}") },
                );
                (kind == "networks").then(|| default(it, "ipam", Map::new()));
            }
        }
        crate::print::prune(&mut content, &FILE);
        for (name, service) in entries(&content["services"]) {
            crate::Service::deserialize(service)
                .with_context(|| place(&places, &["services", name]))?;
        }
        let (model, unset) = (Model::deserialize(&content)?, interpolator.unset.into_inner());
        let project = Project { name, files, model, enabled, variables, unset, content, places };
        project.check().map(|()| project)
    }
}

fn add_env_files(
    service: &mut Value,
    files: &Value,
    variables: &Variables,
    interpolator: &Interpolator,
) -> Result<()> {
    let own = entries(&service["environment"])
        .filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into())));
    let (outer, mut found) = (&own.chain(variables.clone()).collect(), Variables::new());
    for file in items(files) {
        let path = Path::new(file["path"].as_str().context("it has no path")?);
        ensure!(file["format"].is_null() || file["format"] == "raw", "the one format is `raw`");
        interpolator.check_readable(path)?;
        if file["required"] != false || path.exists() {
            Dotenv { interpolator, outer, is_raw: file["format"] == "raw" }
                .read(path, &mut found)?;
        }
    }
    for (name, value) in found {
        if service["environment"].get(&name).is_none() {
            service["environment"][name] = value.into();
        }
    }
    Ok(())
}
