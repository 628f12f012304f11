//! COPY and ADD.

use anyhow::{Context, Result, ensure};

use crate::lines::{Heredoc, Line};
use crate::plan::{Copy, Item, is_git, is_http};
use crate::planner::{Planner, Scope};
use crate::words;

impl Planner<'_> {
    pub fn copy(&mut self, line: &Line, scope: &Scope) -> Result<Copy> {
        let (is_add, expander) = (line.keyword == "ADD", scope.expander());
        let flag = |name| {
            anyhow::Ok(
                line.flag(name)?
                    .map(|text| expander.word(text))
                    .transpose()?
                    .filter(|it| !it.is_empty()),
            )
        };
        let (checksum, unpack, keeps_git) =
            (flag("checksum")?, line.switch("unpack")?, line.switch("keep-git-dir")?);
        let mut sources = if line.heredocs.is_empty() {
            words::list(&line.rest)?
        } else {
            words::shell_words(&line.rest)
        };
        let last = sources.pop().context("it has no destination")?;
        ensure!(
            line.heredocs.is_empty() || Heredoc::opened_by(&last).is_none(),
            "a heredoc is no destination"
        );
        let (mut heredocs, mut items) = (line.heredocs.iter(), Vec::new());
        for word in &sources {
            if let Some(heredoc) = Heredoc::opened_by(word).and_then(|_| heredocs.next()) {
                let content = if heredoc.expands {
                    expander.heredoc(&heredoc.content())?
                } else {
                    heredoc.content()
                };
                items.push(Item::Text { name: heredoc.name.clone(), content });
                continue;
            }
            let (text, checksum) = (expander.word(word)?, checksum.clone());
            ensure!(is_add || !is_http(&text), "COPY takes no URL; ADD does");
            items.push(match text {
                url if is_add && is_git(&url) => {
                    Item::Git { url, checksum, keep_git_folder: keeps_git == Some(true) }
                }
                url if is_http(&url) => Item::Url { url, checksum, unpack: unpack == Some(true) },
                path => Item::Path { path, unpack: is_add && unpack != Some(false) },
            });
        }
        ensure!(
            checksum.is_none() || matches!(items[..], [Item::Url { .. } | Item::Git { .. }]),
            "--checksum is for one URL or git repository"
        );
        let given = expander.word(&last)?;
        let mut destination = scope.absolute(&given);
        if matches!(given.rsplit('/').next(), Some("" | ".")) && destination != "/" {
            destination.push('/');
        }
        let owner = flag("chown")?;
        Ok(Copy {
            from: self.source(line.flag("from")?)?,
            items,
            destination,
            // The names of users are in the files below.
            link: line.switch("link")? == Some(true) && owner.is_none(),
            owner,
            mode: flag("chmod")?.map(|text| text.parse()).transpose()?,
            parents: line.switch("parents")? == Some(true),
            exclude: line
                .flags("exclude")
                .map(|text| text.map(String::from))
                .collect::<Result<_>>()?,
        })
    }
}
