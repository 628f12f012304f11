//! Writes the SDKs' wire types from the OpenAPI document, or fails if they are stale.

use std::{env, fs};

use serde_json::{Map, Value, json};

const NOTICE: &str = "Code generated from the OpenAPI document by `make docs`. DO NOT EDIT.";

#[derive(Clone, Copy, PartialEq)]
enum Language {
    Python,
    TypeScript,
    Go,
}

use Language::{Go, Python, TypeScript};

struct Field {
    name: String,
    schema: Value,
    is_optional: bool,
}

/// The SDKs have classes with the plain names.
fn name_of(schema: &str) -> String {
    let is_taken = ["Sandbox", "Process", "Error"].contains(&schema);
    format!("{schema}{}", if is_taken { "Info" } else { "" })
}

fn list(value: &Value) -> Vec<Value> {
    value
        .as_array()
        .cloned()
        .unwrap_or_else(|| Vec::from_iter((!value.is_null()).then(|| value.clone())))
}

/// The schema without its null, and whether it had one.
fn without_null(schema: &Value) -> (Value, bool) {
    let (choices, types) = (list(&schema["oneOf"]), list(&schema["type"]));
    if choices.iter().any(|it| it["type"] == "null") {
        return (choices.into_iter().find(|it| it["type"] != "null").unwrap(), true);
    }
    let mut plain = schema.clone();
    plain["type"] = json!(types.iter().find(|it| *it != "null"));
    (plain, types.len() > 1)
}

/// The kinds of an event become one object, with all fields of each. An answer has all of its fields.
fn fields(schema: &Value) -> Option<Vec<Field>> {
    let (kinds, mut all) = (list(&schema["oneOf"]), Map::new());
    for part in kinds.iter().chain([schema]) {
        all.extend(part["properties"].as_object().cloned().unwrap_or_default());
    }
    let mut required = list(&schema["required"]);
    if !kinds.is_empty() {
        let names =
            Vec::from_iter(kinds.iter().flat_map(|it| list(&it["properties"]["type"]["enum"])));
        (all["type"], required) = (json!({ "type": "string", "enum": names }), vec![json!("type")]);
    }
    let is_whole = kinds.is_empty() && !is_request(schema);
    let field = |(name, schema): (String, Value)| Field {
        is_optional: !is_whole && !required.contains(&json!(name)),
        name,
        schema,
    };
    (!all.is_empty()).then(|| all.into_iter().map(field).collect())
}

fn is_request(schema: &Value) -> bool {
    schema["additionalProperties"] == false
}

impl Language {
    fn pick<T>(self, each: [T; 3]) -> T {
        each.into_iter().nth(self as usize).unwrap()
    }

    /// In Go, a zero stands for a null, unless `tells_zero`.
    fn type_of(self, schema: &Value, tells_zero: bool) -> String {
        let (schema, is_nullable) = without_null(schema);
        let reference = schema["$ref"].as_str().and_then(|it| it.rsplit('/').next());
        let choices = Vec::from_iter(list(&schema["enum"]).iter().map(Value::to_string));
        let plain = match (reference, schema["type"].as_str()) {
            (Some(name), _) => name_of(name),
            _ if !choices.is_empty() => self.pick([
                format!("Literal[{}]", choices.join(", ")),
                choices.join(" | "),
                "string".into(),
            ]),
            (_, Some("string")) => self.pick(["str", "string", "string"]).into(),
            (_, Some("integer")) => self.pick(["int", "number", "int64"]).into(),
            (_, Some("number")) => self.pick(["float", "number", "float64"]).into(),
            (_, Some("boolean")) => self.pick(["bool", "boolean", "bool"]).into(),
            (_, Some("array")) => {
                let item = self.type_of(&schema["items"], true);
                self.pick([format!("list[{item}]"), format!("{item}[]"), format!("[]{item}")])
            }
            (_, Some("object")) => {
                assert!(schema["properties"].is_null(), "give this object a name: {schema}");
                let (inner, is_nullable) = without_null(&schema["additionalProperties"]);
                let item = self.type_of(&inner, true);
                let item = if is_nullable { self.nullable(&item) } else { item };
                self.pick([
                    format!("dict[str, {item}]"),
                    format!("Record<string, {item}>"),
                    format!("map[string]{item}"),
                ])
            }
            _ => self.pick(["Any", "unknown", "any"]).into(),
        };
        let is_pointer =
            reference.is_some() || tells_zero && ["int64", "float64"].contains(&&*plain);
        if is_nullable && (self != Go || is_pointer) { self.nullable(&plain) } else { plain }
    }

    fn nullable(self, plain: &str) -> String {
        self.pick([format!("{plain} | None"), format!("{plain} | null"), format!("*{plain}")])
    }

    fn comment(self, schema: &Value, indent: &str) -> String {
        let Some(text) = schema["description"].as_str().map(|it| it.replace('\n', " ")) else {
            return String::new();
        };
        self.pick([
            format!("{indent}#: {text}\n"),
            format!("{indent}/** {text} */\n"),
            format!("{indent}// {text}\n"),
        ])
    }

    fn field(self, Field { name, schema, is_optional }: &Field, is_request: bool) -> String {
        let (kind, comment) = (
            self.type_of(schema, !is_request),
            self.comment(schema, self.pick(["    ", "  ", "\t"])),
        );
        let word = |it: &str| match it {
            "id" | "url" | "ttl" | "uid" | "gid" | "html" | "json" | "png" | "jpeg" | "svg" => {
                it.to_uppercase()
            }
            "cpus" => "CPUs".into(),
            "mib" => "MiB".into(),
            _ => it[..1].to_uppercase() + &it[1..],
        };
        match (self, is_optional) {
            (Python, true) => {
                format!("{comment}    \"{name}\": NotRequired[\"{}\"],\n", kind.replace('"', "'"))
            }
            (Python, false) => {
                format!("{comment}    \"{name}\": \"{}\",\n", kind.replace('"', "'"))
            }
            (TypeScript, _) => {
                format!("{comment}  {name}{}: {kind};\n", if *is_optional { "?" } else { "" })
            }
            (Go, _) => {
                let (own, tag) = (
                    String::from_iter(name.split('_').map(word)),
                    if *is_optional { ",omitempty" } else { "" },
                );
                format!("\n{comment}\t{own} {kind} `json:\"{name}{tag}\"`\n")
            }
        }
    }

    fn declaration(self, name: &str, schema: &Value) -> String {
        let (name, comment) = (name_of(name), self.comment(schema, ""));
        let Some(fields) = fields(schema) else {
            let kind = self.type_of(schema, true);
            return self.pick([
                format!("\n{comment}{name} = {kind}\n"),
                format!("\n{comment}export type {name} = {kind};\n"),
                format!("\n{comment}type {name} = {kind}\n"),
            ]);
        };
        let body = String::from_iter(fields.iter().map(|it| self.field(it, is_request(schema))));
        self.pick([
            format!("\n{comment}{name} = TypedDict(\"{name}\", {{\n{body}}})\n"),
            format!("\n{comment}export interface {name} {{\n{body}}}\n"),
            format!("\n{comment}type {name} struct {{{body}}}\n"),
        ])
    }
}

#[test]
fn the_reference_types_match_the_document() {
    let document = firesteel_server::document();
    let schemas = document["components"]["schemas"].as_object().unwrap();
    for (language, file, head) in [
        (
            Python,
            "python/src/firesteel/wire.py",
            format!(
                "\"\"\"{NOTICE}\"\"\"\n\nfrom typing import Any, Literal, NotRequired, TypedDict\n"
            ),
        ),
        (TypeScript, "typescript/src/wire.ts", format!("// {NOTICE}\n")),
        (Go, "go/wire.go", format!("// {NOTICE}\n\npackage firesteel\n")),
    ] {
        let wanted =
            schemas.iter().filter(|(name, _)| !name.starts_with("Page_") && *name != "Binary");
        let text = head
            + &String::from_iter(wanted.map(|(name, schema)| language.declaration(name, schema)));
        let path = super::checkout().join("sdk").join(file);
        if env::var_os("WRITE_REFERENCE").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == text, "sdk/{file} is stale: run `make docs`");
    }
}
