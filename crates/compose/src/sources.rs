//! Which files, variables and profiles a project is made from, and what it is called.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::Variables;
use crate::dotenv::Dotenv;
use crate::interpolate::Interpolator;
use crate::read::absolute;
use crate::yaml::{self, Content};

const USUAL_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];

/// What the user has asked for.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub files: Vec<PathBuf>,
    pub name: Option<String>,
    pub folder: Option<PathBuf>,
    pub env_files: Vec<PathBuf>,
    pub profiles: Vec<String>,
}

pub struct Sources {
    pub name: String,
    pub files: Vec<PathBuf>,
    pub(crate) folder: PathBuf,
    pub(crate) variables: Variables,
    pub(crate) profiles: Vec<String>,
    pub(crate) interpolator: Interpolator,
}

pub fn check_project_name(name: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && simplified(name) == name,
        "{name:?} is no project's name; give -p with lower-case letters, digits, `-` and `_`"
    );
    Ok(())
}

fn simplified(name: &str) -> String {
    let kept = name
        .to_lowercase()
        .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_', "");
    kept.trim_start_matches(['-', '_']).into()
}

/// `outer`, and then what the files add. Without any, that is the `.env` in `folder`, if it has one.
pub fn with_env_files(
    outer: &Variables,
    files: &[PathBuf],
    folder: &Path,
    interpolator: &Interpolator,
) -> Result<Variables> {
    let (mut all, usual) = (Variables::new(), folder.join(".env"));
    let has_usual = files.is_empty() && interpolator.only_text.is_none() && usual.is_file();
    for file in files.iter().chain(has_usual.then_some(&usual)) {
        Dotenv { interpolator, outer, is_raw: false }.read(file, &mut all)?;
    }
    all.extend(outer.clone());
    Ok(all)
}

fn discover(here: &Path) -> Vec<PathBuf> {
    let first = |folder: &Path, names: [String; 4]| {
        names.into_iter().map(|name| folder.join(name)).find(|it| it.is_file())
    };
    let found = here.ancestors().find_map(|folder| {
        let overrides = USUAL_NAMES.map(|name| name.replace(".y", ".override.y"));
        Some([Some(first(folder, USUAL_NAMES.map(String::from))?), first(folder, overrides)])
    });
    found.into_iter().flatten().flatten().collect()
}

impl Sources {
    /// A stranger's project. Loading it reads no file.
    pub fn of_text(
        name: &str,
        text: &str,
        mut variables: Variables,
        profiles: Vec<String>,
    ) -> Result<Self> {
        check_project_name(name)?;
        variables.insert("COMPOSE_PROJECT_NAME".into(), name.into());
        let mut interpolator = Interpolator::default();
        interpolator.only_text = Some(text.trim_start_matches('\u{feff}').into());
        let (files, folder) = (vec![USUAL_NAMES[0].into()], "/nonexistent".into());
        Ok(Self { name: name.into(), files, folder, variables, profiles, interpolator })
    }
}

impl Choice {
    /// `None` if no file is named, and there is none in `here` or above it.
    pub fn resolve(&self, here: &Path, environment: &Variables) -> Result<Option<Sources>> {
        let (interpolator, whole) =
            (Interpolator::default(), |path: &PathBuf| absolute(here, path));
        let listed = |variables: &Variables, name: &str, separator: char| -> Vec<String> {
            let items = variables.get(name).into_iter().flat_map(|text| text.split(separator));
            items.map(|item| item.trim().into()).filter(|item: &String| !item.is_empty()).collect()
        };
        let paths = |given: &[PathBuf], listed: Vec<String>| match given {
            [] => Vec::from_iter(listed.iter().map(|path| whole(&path.into()))),
            _ => given.iter().map(whole).collect(),
        };
        let (env_files, given) = (
            paths(&self.env_files, listed(environment, "COMPOSE_ENV_FILES", ',')),
            self.folder.as_ref().map(whole),
        );
        let start = given.as_deref().unwrap_or(here);
        // The `.env` that is here can name the files.
        let near = if self.files.is_empty() {
            with_env_files(environment, &env_files, start, &interpolator)?
        } else {
            environment.clone()
        };
        let files = Some(paths(&self.files, listed(&near, "COMPOSE_FILE", ':')))
            .filter(|it| !it.is_empty());
        let files = files.unwrap_or_else(|| discover(start));
        let Some(folder) = given
            .or(files.first().and_then(|file| file.parent().map(PathBuf::from)))
            .filter(|_| !files.is_empty())
        else {
            return Ok(None);
        };
        let mut variables = with_env_files(&near, &env_files, &folder, &interpolator)?;
        let name = match self
            .name
            .as_ref()
            .or(variables.get("COMPOSE_PROJECT_NAME").filter(|it| !it.is_empty()))
        {
            Some(name) => name.clone(),
            None => simplified(
                &own_name(&files, &variables)?
                    .unwrap_or(folder.file_name().unwrap_or_default().to_string_lossy().into()),
            ),
        };
        check_project_name(&name)?;
        variables.insert("COMPOSE_PROJECT_NAME".into(), name.clone());
        let profiles = if self.profiles.is_empty() {
            listed(&variables, "COMPOSE_PROFILES", ',')
        } else {
            self.profiles.clone()
        };
        Ok(Some(Sources { name, files, folder, variables, profiles, interpolator }))
    }
}

/// The last `name` at the top of a file.
fn own_name(files: &[PathBuf], variables: &Variables) -> Result<Option<String>> {
    let mut found = None;
    for file in files {
        for document in
            yaml::parse(&yaml::read_text(file)?).with_context(|| file.display().to_string())?
        {
            if let Content::Map(top) = document.content
                && let Some(yaml::Node { content: Content::Scalar(name), line, .. }) =
                    top.get("name")
            {
                let name =
                    Interpolator::default().expand(&yaml::text_of(name), &|it| variables.get(it));
                found =
                    Some(name.with_context(|| format!("{}: line {line}: name", file.display()))?)
                        .filter(|it| !it.is_empty())
                        .or(found);
            }
        }
    }
    Ok(found)
}
