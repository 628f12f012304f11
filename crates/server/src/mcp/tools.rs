//! The tools. An agent reads their descriptions, and the comments on their arguments.

use std::io::{self, Read};
use std::sync::{Arc, LazyLock};

use data_encoding::BASE64;
use firesteel_engine::Stream;
use firesteel_platform::{Caller, Piece, Sandbox, Use};
use firesteel_proto::files::{Action, Entry};
use rmcp::handler::server::router::tool::ToolRouter;
use rmcp::handler::server::tool::ToolCallContext;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, ContentBlock, Implementation, IntoContents,
    ServerCapabilities, ServerConfig,
};
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, tool, tool_handler, tool_router};
use serde::Deserialize;

use super::excerpt::{Excerpt, KEPT};
use super::owner::Owner;
use crate::api::exec::Exec;
use crate::api::files::{act, file_at, from_workdir};
use crate::api::previews::{NewPreview, issue};
use crate::error::{Answer, ApiError, Code};
use crate::seats::{blocking, spawn};

const USUAL_SECONDS: f64 = 60.0;
const MOST_ENTRIES: usize = 200;
const LARGEST_IMAGE: usize = 1 << 20;
const IMAGES: [(&[u8], &str); 2] = [(b"\x89PNG", "image/png"), (b"\xff\xd8\xff", "image/jpeg")];

static TOOLS: LazyLock<ToolRouter<Owner>> = LazyLock::new(Owner::tool_router);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    /// A script for `sh -c`.
    command: String,
    /// An OCI image such as `node:24-slim`, a template or a snapshot. Leave it out for the default.
    image: Option<String>,
    /// It is then killed. By default 60.
    timeout_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Create {
    /// An OCI image such as `node:24-slim`, a template or a snapshot. Leave it out for the default.
    image: Option<String>,
    /// By default 256, or that of the template or the snapshot.
    memory_mib: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Execute {
    sandbox: String,
    /// A script for `sh -c`.
    command: String,
    /// It is then killed. By default 60.
    timeout_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    sandbox: String,
    path: String,
    /// In bytes, to carry on where an earlier call was cut.
    offset: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    sandbox: String,
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    sandbox: String,
    path: String,
    /// A name, to carry on where an earlier call was cut.
    after: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Save {
    sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Fork {
    sandbox: String,
    /// By default 1.
    count: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    sandbox: String,
    snapshot: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Preview {
    sandbox: String,
    port: u16,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Delete {
    /// That of a sandbox or a snapshot.
    id: String,
}

impl IntoContents for ApiError {
    fn into_contents(self) -> Vec<ContentBlock> {
        self.message.into_contents()
    }
}

/// A sandbox that is removed when this is dropped, as by a call that is cancelled.
struct Passing(Caller, Arc<Sandbox>);

impl Drop for Passing {
    fn drop(&mut self) {
        let (tenant, sandbox) = (self.0.tenant.clone(), self.1.clone());
        spawn(move || tenant.remove(&sandbox));
    }
}

impl Owner {
    async fn shell(&self, sandbox: Use, script: String, seconds: Option<f64>) -> Answer<String> {
        let seconds = seconds.unwrap_or(USUAL_SECONDS).min(self.limits.command_time.as_secs_f64());
        let exec = Exec {
            command: vec!["sh".into(), "-c".into(), script],
            timeout_seconds: Some(seconds),
            ..Exec::default()
        };
        let ((reader, _owned), mut outputs) = (
            exec.start(self.caller.clone(), &sandbox).await?,
            [Excerpt::default(), Excerpt::default()],
        );
        let exit = loop {
            match reader.next().await {
                Piece::Output(stream, bytes, _) => {
                    outputs[usize::from(stream == Stream::Stderr)].add(&bytes)
                }
                Piece::Gap(_) => {}
                Piece::End(outcome) => {
                    break outcome.map_err(|cause| Code::WrongState.saying(cause))?;
                }
            }
        };
        let ending = match exit {
            _ if exit.timed_out => format!("killed at its timeout of {seconds} seconds"),
            _ if exit.out_of_memory => {
                format!("exit code {}, after running out of memory", exit.code)
            }
            _ => format!("exit code {}", exit.code),
        };
        let streams =
            ["stdout", "stderr"].into_iter().zip(outputs).filter(|(_, it)| !it.is_empty());
        Ok(streams.fold(ending, |text, (name, output)| format!("{text}\n--- {name}\n{output}")))
    }
}

#[tool_router]
impl Owner {
    #[tool(
        description = "Run one shell command in a fresh Linux VM, which is then deleted. Gives the exit code and the output. To keep files or processes between commands, use `create` and `exec`."
    )]
    async fn run(&self, Parameters(wish): Parameters<Run>) -> Answer<String> {
        let passing = Passing(self.caller.clone(), self.start(wish.image, None).await?);
        let said =
            self.shell(passing.1.clone().enter().await, wish.command, wish.timeout_seconds).await;
        blocking(move || passing.0.tenant.remove(&passing.1)).await.and(said)
    }

    #[tool(
        description = "Create a sandbox: a Linux VM of its own, which keeps its files and processes until it is deleted or its time runs out. Gives its id.",
        annotations(destructive_hint = false)
    )]
    async fn create(&self, Parameters(wish): Parameters<Create>) -> Answer<String> {
        Ok(self.start(wish.image, wish.memory_mib).await?.id.clone())
    }

    #[tool(
        description = "Run a shell command in a sandbox, and wait for it. Gives the exit code, and the first and last 8 KiB of each stream. To leave a server running, end the command with `>/tmp/log 2>&1 &`."
    )]
    async fn exec(&self, Parameters(wish): Parameters<Execute>) -> Answer<String> {
        self.shell(self.enter(&wish.sandbox).await?, wish.command, wish.timeout_seconds).await
    }

    #[tool(
        description = "Read a file in a sandbox, 16 KiB at a time. A PNG or JPEG of up to 1 MiB is given as an image.",
        annotations(read_only_hint = true)
    )]
    async fn read_file(&self, Parameters(wish): Parameters<ReadFile>) -> Answer<ContentBlock> {
        let (sandbox, offset) = (self.enter(&wish.sandbox).await?, wish.offset.unwrap_or(0));
        let at = file_at(&sandbox, from_workdir(&sandbox, &wish.path)?);
        let ((), mut content) = act(self.caller.clone(), at, Action::Read).await?;
        blocking(move || {
            let mut bytes = Vec::new();
            io::copy(&mut (&mut content).take(offset), &mut io::sink())?;
            content.take(LARGEST_IMAGE as u64 + 1).read_to_end(&mut bytes)?;
            if let Some((_, kind)) =
                IMAGES.iter().find(|it| bytes.starts_with(it.0) && bytes.len() <= LARGEST_IMAGE)
            {
                return Ok(ContentBlock::image(BASE64.encode(&bytes), *kind));
            }
            // It is cut before a letter, and not in one.
            let is_start = |&at: &usize| bytes.get(at).is_some_and(|byte| byte & 0xc0 != 0x80);
            let end = (2 * KEPT - 3..=2 * KEPT).rev().find(is_start).unwrap_or(2 * KEPT);
            let end = if bytes.len() > 2 * KEPT { end } else { bytes.len() };
            let note = (end < bytes.len())
                .then(|| format!("\n[cut here; the rest is at offset {}]", offset + end as u64));
            Ok(ContentBlock::text(format!(
                "{}{}",
                String::from_utf8_lossy(&bytes[..end]),
                note.unwrap_or_default()
            )))
        })
        .await
    }

    #[tool(
        description = "Write a text file in a sandbox, in place of any that is there. Its folders are made."
    )]
    async fn write_file(&self, Parameters(wish): Parameters<WriteFile>) -> Answer<String> {
        let (sandbox, engine) = (self.enter(&wish.sandbox).await?, self.caller.engine());
        let path = from_workdir(&sandbox, &wish.path)?;
        blocking(move || {
            let size = engine
                .write_file(file_at(&sandbox, path.clone()), None, wish.content.as_bytes())?
                .size;
            Ok(format!("wrote {size} bytes to {path}"))
        })
        .await
    }

    #[tool(
        description = "List a folder in a sandbox, 200 names at a time, each with its size. Folders end with a slash.",
        annotations(read_only_hint = true)
    )]
    async fn list_files(&self, Parameters(wish): Parameters<ListFiles>) -> Answer<String> {
        let sandbox = self.enter(&wish.sandbox).await?;
        let action =
            Action::List { after: wish.after.unwrap_or_default(), count: MOST_ENTRIES as u32 + 1 };
        let all: Vec<Entry> = act(
            self.caller.clone(),
            file_at(&sandbox, from_workdir(&sandbox, &wish.path)?),
            action,
        )
        .await?
        .0;
        let line = |it: &Entry| {
            if it.leads_to_folder {
                format!("{:.255}/\n", it.name)
            } else {
                format!("{:.255}\t{}\n", it.name, it.size)
            }
        };
        let note = (all.len() > MOST_ENTRIES)
            .then(|| "[cut here; give the last name as `after` for more]".into());
        Ok(all.iter().take(MOST_ENTRIES).map(line).chain(note).collect())
    }

    #[tool(
        description = "Save a sandbox's files, memory and running processes, in milliseconds. It carries on. Gives the snapshot's id, for `rollback` or `create`.",
        annotations(destructive_hint = false)
    )]
    async fn snapshot(&self, Parameters(wish): Parameters<Save>) -> Answer<String> {
        self.save(&wish.sandbox).await
    }

    #[tool(
        description = "Make independent copies of a running sandbox, with its files, memory and processes, to try several things at once. Gives their ids, one on each line.",
        annotations(destructive_hint = false)
    )]
    async fn fork(&self, Parameters(wish): Parameters<Fork>) -> Answer<String> {
        Ok(self
            .copy(&wish.sandbox, wish.count.unwrap_or(1))
            .await?
            .iter()
            .map(|it| format!("{}\n", it.id))
            .collect())
    }

    #[tool(
        description = "Put a sandbox back to a snapshot. All that has happened in it since is lost."
    )]
    async fn rollback(&self, Parameters(wish): Parameters<Rollback>) -> Answer<String> {
        let (sandbox, caller) = (self.enter(&wish.sandbox).await?, self.caller.clone());
        if !self.has_snapshot(&wish.snapshot) {
            return Err(Code::NotFound.saying("there is no such snapshot; `list` shows them"));
        }
        blocking(move || {
            let engine = caller.engine();
            engine.remove_snapshot(&engine.rollback(&sandbox.handle, &wish.snapshot)?)?;
            caller.tenant.look_at(&sandbox).map(|()| "rolled back".into())
        })
        .await
    }

    #[tool(
        description = "Get a URL at which the user can open a web server that is listening in a sandbox. It lasts an hour. The page's links must be relative.",
        annotations(destructive_hint = false)
    )]
    async fn preview(
        &self,
        Parameters(Preview { sandbox, port }): Parameters<Preview>,
    ) -> Answer<String> {
        let view = issue(
            self.app,
            &self.caller,
            &*self.find(&sandbox)?,
            NewPreview { port, seconds: None },
            self.called.as_deref(),
        )?;
        view.subdomain_url
            .or(view.url)
            .ok_or_else(|| Code::Failed.saying("the server listens on no TCP port"))
    }

    #[tool(
        description = "List your sandboxes, with the time that each has left, and your snapshots.",
        annotations(read_only_hint = true)
    )]
    async fn list(&self) -> Answer<String> {
        let line = |it: &Arc<Sandbox>| {
            let left = it.lifetime().remove_in_seconds;
            it.record(|vm| {
                format!(
                    "sandbox {}: {}, {}, {left} seconds left\n",
                    it.id,
                    vm.spec.image.name,
                    vm.status.name()
                )
            })
        };
        let snapshots =
            self.snapshots().await?.into_iter().map(|name| format!("snapshot {name}\n"));
        let text = String::from_iter(self.sandboxes().iter().map(line).chain(snapshots));
        Ok(if text.is_empty() { "there are none".into() } else { text })
    }

    #[tool(description = "Delete a sandbox with all of its files, or a snapshot.")]
    async fn delete(&self, Parameters(Delete { id }): Parameters<Delete>) -> Answer<String> {
        let (caller, sandbox) =
            (self.caller.clone(), (!self.has_snapshot(&id)).then(|| self.find(&id)).transpose()?);
        let remove = move || {
            sandbox.map_or_else(
                || caller.engine().remove_snapshot(&id),
                |it| caller.tenant.remove(&it),
            )
        };
        blocking(remove).await.map(|()| "deleted".into())
    }
}

#[tool_handler(router = TOOLS)]
impl ServerHandler for Owner {
    fn get_info(&self) -> ServerConfig {
        let limits = &self.limits;
        let [command, sandbox] =
            [limits.command_time, limits.sandbox_time].map(humantime::format_duration);
        let mut config = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        config.server_info = Implementation::new("firesteel", env!("CARGO_PKG_VERSION"));
        config.with_instructions(format!(
            "Sandboxes are Linux VMs that cannot see the user's files. The default image is {}. You can have {} at once. A sandbox lasts at most {sandbox}, and a command at most {command}.",
            limits.image, limits.sandboxes
        ))
    }

    /// A call that is cancelled is dropped, which kills its command.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let cancel = context.ct.clone();
        let answer = cancel
            .run_until_cancelled(TOOLS.call(ToolCallContext::new(self, request, context)))
            .await;
        answer.unwrap_or_else(|| Err(ErrorData::internal_error("the call was cancelled", None)))
    }
}
