//! Git, run in the sandbox, and so under its policy.

use std::collections::BTreeMap;

use axum::Json;
use data_encoding::BASE64;
use firesteel_platform::{Caller, Use};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::exec::Exec;
use super::files::absolute;
use crate::error::{Answer, Code};
use crate::extract::{Awake, Input, Query, Who};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(git_clone)).routes(routes!(git_status))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct GitClone {
    url: String,
    path: String,
    /// A branch or a tag.
    branch: Option<String>,
    /// By default all of the history.
    #[schema(minimum = 1)]
    depth: Option<u32>,
    /// By default `x-access-token`.
    username: Option<String>,
    /// For HTTP. It is sent to this URL alone, and is not stored.
    password: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Repository {
    path: String,
}

#[derive(Default, Serialize, ToSchema)]
struct GitStatus {
    /// It is null where HEAD is detached.
    branch: Option<String>,
    /// It is null before the first commit.
    commit: Option<String>,
    upstream: Option<String>,
    ahead: u64,
    behind: u64,
    files: Vec<GitFile>,
}

#[derive(Serialize, ToSchema)]
struct GitFile {
    path: String,
    /// Git's two letters, for the index and the work tree. `.` is unchanged, and `??` is untracked.
    status: String,
    renamed_from: Option<String>,
}

async fn git(
    caller: Caller,
    sandbox: &Use,
    words: Vec<String>,
    mut env: BTreeMap<String, String>,
) -> Answer<String> {
    env.insert("GIT_TERMINAL_PROMPT".into(), "0".into());
    let (exit, [output, complaint], truncated) =
        Exec { command: [vec!["git".into()], words].concat(), env, ..Exec::default() }
            .run(caller, sandbox)
            .await?;
    match (exit.code, truncated) {
        (0, false) => Ok(String::from_utf8_lossy(&output).into()),
        (0, true) => Err(Code::Failed.saying("git has said more than the limit of 8 MiB")),
        _ => Err(Code::Failed.saying(format_args!(
            "git has failed: {:.2000}",
            String::from_utf8_lossy(&complaint).trim()
        ))),
    }
}

/// The format is git-status(1)'s "Porcelain Format Version 2".
fn parse(text: &str) -> GitStatus {
    let (mut status, mut records) = (GitStatus::default(), text.split_terminator('\0'));
    while let Some((kind, rest)) = records.next().and_then(|record| record.split_once(' ')) {
        let (first, value) = rest.split_once(' ').unwrap_or((rest, ""));
        let unless = |none: &str| (value != none).then(|| value.to_owned());
        let (letters, fields) = match (kind, first) {
            ("1", _) => (first, 8),
            ("2", _) => (first, 9),
            ("u", _) => (first, 10),
            ("?", _) => ("??", 1),
            (_, header) => {
                let count = |sign| {
                    value.split(' ').find_map(|it| it.strip_prefix(sign)?.parse().ok()).unwrap_or(0)
                };
                match header {
                    "branch.oid" => status.commit = unless("(initial)"),
                    "branch.head" => status.branch = unless("(detached)"),
                    "branch.upstream" => status.upstream = unless(""),
                    "branch.ab" => (status.ahead, status.behind) = (count('+'), count('-')),
                    _ => {}
                }
                continue;
            }
        };
        let (path, renamed_from) = (
            rest.splitn(fields, ' ').last().unwrap_or_default(),
            (kind == "2").then(|| records.next()).flatten(),
        );
        status.files.push(GitFile {
            path: path.into(),
            status: letters.into(),
            renamed_from: renamed_from.map(String::from),
        });
    }
    status
}

/// Clone a repository. The image must have git.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/git/clone", tag = "git", request_body = GitClone, responses((status = 200, description = "Its status", body = GitStatus)))]
async fn git_clone(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(wish): Input<GitClone>,
) -> Answer<Json<GitStatus>> {
    let (path, mut words, mut env) =
        (absolute(wish.path)?, vec!["clone".into(), "--quiet".into()], BTreeMap::new());
    if wish.password.is_some() || wish.username.is_some() {
        let login = format!(
            "{}:{}",
            wish.username.as_deref().unwrap_or("x-access-token"),
            wish.password.unwrap_or_default()
        );
        // Git would send it on after a redirect.
        let settings = [
            (
                "http.extraHeader",
                format!("Authorization: Basic {}", BASE64.encode(login.as_bytes())),
            ),
            ("http.followRedirects", "false".into()),
        ];
        env.insert("GIT_CONFIG_COUNT".into(), settings.len().to_string());
        for (index, (key, value)) in settings.into_iter().enumerate() {
            env.extend([
                (format!("GIT_CONFIG_KEY_{index}"), key.into()),
                (format!("GIT_CONFIG_VALUE_{index}"), value),
            ]);
        }
    }
    words.extend(
        wish.branch
            .map(|it| format!("--branch={it}"))
            .into_iter()
            .chain(wish.depth.map(|it| format!("--depth={it}"))),
    );
    words.extend(["--".into(), wish.url, path.clone()]);
    git(caller.clone(), &sandbox, words, env).await?;
    git_status(Who(caller), Awake(sandbox), Query(Repository { path })).await
}

/// The branch of a repository, and its files that have changed.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/git/status", tag = "git", params(Repository), responses((status = 200, description = "Its status", body = GitStatus)))]
async fn git_status(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(at): Query<Repository>,
) -> Answer<Json<GitStatus>> {
    let words = [
        "-C",
        &absolute(at.path)?,
        "--no-optional-locks",
        "status",
        "--porcelain=v2",
        "--branch",
        "-z",
    ]
    .map(String::from);
    Ok(Json(parse(&git(caller, &sandbox, words.into(), BTreeMap::new()).await?)))
}
