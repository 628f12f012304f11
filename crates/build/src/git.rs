//! Checks a git repository out, with the `git` command.
//!
//! A repository that the user has named is fetched with their settings and credentials. Any other
//! is a stranger's word: it is fetched under the egress policy, and gets credentials only from
//! `--ssh` and `--secret`. Submodules are always of that kind, so git is never left to fetch them.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;
use firesteel_image::Ignore;
use firesteel_net::gateway::admitted;
use tempfile::TempDir;

use crate::Options;
use crate::files::Files;
use crate::proxy::with_proxy;

const MOST_REPOSITORIES: usize = 1000;

#[derive(Debug, PartialEq)]
pub struct Remote {
    url: String,
    reference: String,
    folder: String,
}

impl Remote {
    /// `URL[#REF[:FOLDER]]`
    pub fn parse(text: &str) -> Result<Self> {
        let (url, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (reference, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
        ensure!(!url.contains('?'), "a git URL takes #REF:FOLDER, and no query");
        ensure!(
            !reference.starts_with(['-', '+']) && !reference.contains('*'),
            "{reference:?} is no branch, tag or commit"
        );
        Ok(Self {
            url: url.into(),
            reference: if reference.is_empty() { "HEAD" } else { reference }.into(),
            folder: folder.into(),
        })
    }
}

/// A URL's scheme, what comes before its host, that, its port, and the rest.
fn parts(url: &str) -> Result<(&str, &str, &str, u16, &str)> {
    ensure!(
        !url.contains("::") || url.contains('['),
        "only http, https, ssh and git URLs are fetched"
    );
    let (scheme, rest) = url.split_once("://").unwrap_or(("ssh", url));
    let end = rest
        .find(if url.contains("://") { '/' } else { ':' })
        .context("it is no URL of a server")?;
    let (login, server) = rest[..end].split_at(rest[..end].rfind('@').map_or(0, |at| at + 1));
    let usual = [("http", 80), ("https", 443), ("ssh", 22), ("git", 9418)]
        .into_iter()
        .find(|(known, _)| *known == scheme);
    let usual = usual.context("only http, https, ssh and git URLs are fetched")?.1;
    let (host, port) = server
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse().ok()?)))
        .unwrap_or((server, usual));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
    ensure!(
        !host.is_empty() && host.chars().all(is_plain) && !rest.starts_with('-'),
        "{host:?} is no host"
    );
    Ok((scheme, login, host, port, &rest[end..]))
}

/// Without its password.
fn shown(url: &str) -> String {
    parts(url).map_or(url.into(), |(_, login, ..)| {
        if login.contains(':') { url.replacen(login, "", 1) } else { url.into() }
    })
}

/// A git that knows nothing of the user.
fn git(folder: &Path) -> Command {
    let mut git = Command::new("git");
    git.env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "PATH"))
        .current_dir(folder);
    git.env("GIT_CONFIG_NOSYSTEM", "1")
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_TERMINAL_PROMPT", "0");
    // libcurl would look for .netrc in the home that the user database names.
    git.env("HOME", "/nonexistent")
        .env("GIT_ALLOW_PROTOCOL", "http:https:ssh:git")
        .stdin(Stdio::null());
    git
}

fn output(git: &mut Command) -> Result<String> {
    let output = git.output().context("cannot run git; is it installed?")?;
    let complaint =
        String::from_utf8_lossy(&output.stderr).replace(|c: char| c.is_control() && c != '\n', "");
    ensure!(output.status.success(), "{:.2000}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn fetch_with(mut git: Command, url: &str, reference: &str) -> Result<()> {
    let is_short_hash = (4..40).contains(&reference.len())
        && reference.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut shallow = Command::new("git");
    shallow
        .args(git.get_args())
        .current_dir(git.get_current_dir().unwrap_or(".".as_ref()))
        .stdin(Stdio::null());
    if git.get_envs().len() > 0 {
        shallow.env_clear().envs(git.get_envs().filter_map(|(name, value)| Some((name, value?))));
    }
    let fetch = ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules"];
    let wanted = format!("{reference}:refs/wanted");
    match output(shallow.args(fetch).args(["--depth=1", "--", url, &wanted])) {
        // Servers give no commit by the start of its hash, and the plainest give no shallow history.
        Err(error)
            if is_short_hash || reference.len() == 40 || error.to_string().contains("shallow") =>
        {
            let all = [
                "+refs/heads/*:refs/remotes/origin/*",
                "+refs/tags/*:refs/tags/*",
                "+HEAD:refs/remotes/origin/HEAD",
            ];
            output(git.args(fetch).args(["--", url]).args(all))?;
            let folder = git.get_current_dir().unwrap_or(".".as_ref());
            let point =
                |at: &str| output(self::git(folder).args(["update-ref", "refs/wanted", at]));
            point(&format!("origin/{reference}")).or_else(|_| point(reference)).map(drop)
        }
        other => other.map(drop),
    }
}

fn fetch_for_stranger(folder: &Path, url: &str, reference: &str, options: &Options) -> Result<()> {
    let ((scheme, login, host, port, rest), policy, mut git) =
        (parts(url)?, &options.network.policy, git(folder));
    if scheme.starts_with("http") {
        let secret = |name: &str| {
            let value =
                options.secrets.get(&format!("{name}.{host}")).or(options.secrets.get(name))?;
            Some(String::from_utf8_lossy(value).trim().to_owned())
        };
        let basic = |token| {
            format!(
                "Basic {}",
                base64::engine::general_purpose::STANDARD.encode(format!("x-access-token:{token}"))
            )
        };
        if let Some(value) = secret("GIT_AUTH_HEADER").or(secret("GIT_AUTH_TOKEN").map(basic)) {
            ensure!(!value.contains(char::is_control), "the secret for git has several lines");
            // Git would send it on after a redirect.
            git.args(["-c", "http.followRedirects=false", "--config-env=http.extraHeader=HEADER"]);
            git.env("HEADER", format!("Authorization: {value}"));
        }
        git.envs(
            std::env::vars_os()
                .filter(|(name, _)| name == "SSL_CERT_FILE")
                .map(|(_, file)| ("GIT_SSL_CAINFO", file)),
        );
        return with_proxy(policy, |proxy| {
            git.args(["-c", &format!("http.proxy=socks5h://{proxy}")]);
            fetch_with(git, url, reference)
        });
    }
    let address = admitted(policy, host, port)?[0];
    if scheme == "git" {
        return fetch_with(git, &format!("git://{login}{address}{rest}"), reference);
    }
    let agent =
        options.agents.get("default").context("it needs an SSH agent; give `--ssh default`")?;
    let alias = if port == 22 { host.into() } else { format!("[{host}]:{port}") };
    let ssh = format!(
        "ssh -F /dev/null -o BatchMode=yes -o IdentityFile=none -o UpdateHostKeys=no -o HostName={} -o 'HostKeyAlias={alias}' \
         -o StrictHostKeyChecking=accept-new -o 'UserKnownHostsFile=.git/known_hosts ~/.ssh/known_hosts'",
        address.ip()
    );
    git.env("SSH_AUTH_SOCK", agent).env("GIT_SSH_COMMAND", ssh).env("GIT_SSH_VARIANT", "ssh");
    fetch_with(git, url, reference)
}

/// A submodule's URL may be relative to its parent's.
fn relative_to(parent: &str, mut url: &str) -> String {
    let mut base = parent.trim_end_matches('/');
    if !url.starts_with("./") && !url.starts_with("../") {
        return url.into();
    }
    loop {
        if let Some(rest) = url.strip_prefix("../") {
            // The colon of `user@host:path` stays.
            (url, base) =
                (rest, base.rfind(['/', ':']).map_or(base, |at| base[..=at].trim_end_matches('/')));
        } else if let Some(rest) = url.strip_prefix("./") {
            url = rest;
        } else {
            return format!("{base}{}{url}", if base.ends_with(':') { "" } else { "/" });
        }
    }
}

struct Checkout<'a> {
    options: &'a Options,
    keep_git_folder: bool,
    repositories: usize,
}

impl Checkout<'_> {
    /// Gives the commit.
    fn fill(
        &mut self,
        folder: &Path,
        url: &str,
        reference: &str,
        is_users: bool,
    ) -> Result<String> {
        self.repositories += 1;
        ensure!(
            self.repositories <= MOST_REPOSITORIES,
            "it has more than the limit of {MOST_REPOSITORIES} submodules"
        );
        let run = |words: &[&str]| output(git(folder).args(words));
        run(&["init", "--quiet", "--template="])?;
        if is_users {
            let mut git = Command::new("git");
            git.current_dir(folder).args(["--git-dir=.git"]);
            let local = Path::new(url)
                .canonicalize()
                .ok()
                .and_then(|path| path.into_os_string().into_string().ok());
            fetch_with(git, local.as_deref().unwrap_or(url), reference)?;
        } else {
            fetch_for_stranger(folder, url, reference, self.options)?;
        }
        // With no setting but ours, no filter or hook of the repository's can run.
        let mut checkout = Command::new("sh");
        checkout
            .env_clear()
            .envs(git(folder).get_envs().filter_map(|(name, value)| Some((name, value?))));
        output(
            checkout
                .current_dir(folder)
                .args(["-c", "umask 022 && exec git checkout --quiet --detach refs/wanted"]),
        )?;
        for entry in run(&["ls-files", "--stage", "-z"])?.split('\0') {
            let Some((commit, path)) =
                entry.strip_prefix("160000 ").and_then(|rest| rest.split_once(" 0\t"))
            else {
                continue;
            };
            let settings =
                run(&["config", "--blob", "HEAD:.gitmodules", "-z", "--list"]).unwrap_or_default();
            let mut settings = settings.split('\0').filter_map(|setting| setting.split_once('\n'));
            let name = settings
                .clone()
                .find_map(|(key, value)| key.strip_suffix(".path").filter(|_| value == path));
            let Some((_, own)) = name
                .and_then(|name| settings.find(|(key, _)| key.strip_suffix(".url") == Some(name)))
            else {
                continue;
            };
            let (own, place) = (relative_to(url, own), folder.join(path));
            ensure!(place.canonicalize()? == place, "the submodule {path:?} lies behind a link");
            self.fill(&place, &own, commit, false)
                .with_context(|| format!("its submodule {path:?}, from {:?}", shown(&own)))?;
        }
        let commit = run(&["rev-parse", "HEAD"])?.trim().into();
        if self.keep_git_folder {
            run(&["remote", "add", "--", "origin", &shown(url)])?;
            ["FETCH_HEAD", "known_hosts"]
                .iter()
                .for_each(|name| drop(std::fs::remove_file(folder.join(".git").join(name))));
        } else {
            fs_err::remove_dir_all(folder.join(".git"))?;
        }
        Ok(commit)
    }
}

/// Gives the files, and what holds them. `commit` is the start of the hash that they must have.
pub fn check_out(
    remote: &Remote,
    is_users: bool,
    commit: Option<&str>,
    keep_git_folder: bool,
    options: &Options,
) -> Result<(Files, TempDir)> {
    let check_out = || {
        let top = tempfile::Builder::new()
            .prefix("firesteel-git-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let folder = top.path().canonicalize()?.join("files");
        fs_err::create_dir(&folder)?;
        fs_err::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        let found = Checkout { options, keep_git_folder, repositories: 0 }.fill(
            &folder,
            &remote.url,
            &remote.reference,
            is_users,
        )?;
        if let Some(commit) = commit.filter(|commit| !found.starts_with(commit)) {
            bail!("it is at the commit {found}, not {commit}");
        }
        Ok((Files::of_folder(&folder, Ignore::default())?.narrow(&remote.folder)?, top))
    };
    check_out().with_context(|| format!("cannot fetch {}", shown(&remote.url)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_taken_apart_as_git_does() {
        assert_eq!(parts("git@a.test:x/y.git").unwrap(), ("ssh", "git@", "a.test", 22, ":x/y.git"));
        assert_eq!(parts("https://u:p@[::1]:8/x").unwrap(), ("https", "u:p@", "[::1]", 8, "/x"));
        for bad in
            ["/etc", "file:///etc", "ssh://-oProxyCommand=x/y", "ssh://a'b/c", "ext::sh -c x"]
        {
            assert!(parts(bad).is_err(), "{bad}");
        }
        assert_eq!(relative_to("https://a.test/x/y.git/", "../../z/./w"), "https://a.test/z/./w");
        assert_eq!(relative_to("git@a.test:y.git", "../z"), "git@a.test:z");
    }
}
