//! Tokens as Secrets. Each holds the hash of its token, and not the token.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use data_encoding::{BASE64, HEXLOWER};
use firesteel_engine::{parse_document, print_document};
use firesteel_platform::Token;
use firesteel_server::complain;
use serde_json::{Value, json};

use crate::kubernetes::{self, KIND, Kubernetes, News, Object};

/// Our names have capitals and `_`, which those of Kubernetes cannot.
pub fn secret_name(token: &str) -> String {
    format!("token-{}", HEXLOWER.encode(token.as_bytes()))
}

pub fn secret(key: &str, token: &Token) -> Result<Value> {
    let [key, text] = [key.as_bytes(), &print_document(token)?].map(|it| BASE64.encode(it));
    let annotations = json!({ "cluster.firesteel/token": token.name });
    Ok(json!({
        "metadata": { "labels": { KIND: "token" }, "annotations": annotations },
        "immutable": true,
        "data": { "hash": key, "token": text },
    }))
}

/// With its key.
pub fn read(secret: &Object) -> Result<(String, Token)> {
    let field = |name: &str| {
        let text =
            secret.data["data"][name].as_str().with_context(|| format!("it lacks {name}"))?;
        anyhow::Ok(BASE64.decode(text.as_bytes())?)
    };
    let read =
        || anyhow::Ok((String::from_utf8(field("hash")?)?, parse_document(&field("token")?)?));
    read().with_context(|| format!("the Secret {} is no token", kubernetes::name(secret)))
}

/// Gives `take` all tokens, by their keys, whenever they change.
pub fn follow(cluster: &Kubernetes, take: impl Fn(BTreeMap<String, Token>) + Send + 'static) {
    let (mut all, mut is_complete) = (BTreeMap::<String, (String, Token)>::new(), false);
    cluster.tokens().follow(Box::new(move |news| {
        match news {
            News::Put(secret) => {
                all.remove(kubernetes::name(secret));
                let token = read(secret).inspect_err(complain).ok();
                all.extend(token.map(|it| (kubernetes::name(secret).into(), it)));
            }
            News::Gone(name) => drop(all.remove(name)),
            News::Complete => is_complete = true,
        }
        if is_complete {
            take(all.values().cloned().collect());
        }
    }));
}
