//! Laying one document over another.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::schema::Shape;

pub fn drop_key(value: &mut Value, key: &[String]) {
    if let Some((last, way)) = key.split_last()
        && let Some(Value::Object(parent)) =
            way.iter().try_fold(value, |value, key| value.get_mut(key))
    {
        parent.remove(last);
    }
}

pub fn merged(base: Value, over: Value, shape: &Shape) -> Value {
    match (base, over, shape.core()) {
        (_, over, Shape::Words) => over,
        (base, Value::Null, _) => base,
        (Value::Object(mut base), Value::Object(over), Shape::Pairs(_)) => {
            base.extend(over);
            base.into()
        }
        (Value::Object(mut base), Value::Object(over), _) => {
            // The options of one logging driver mean nothing to another.
            if base.get("driver").zip(over.get("driver")).is_some_and(|(old, new)| old != new) {
                base.remove("options");
            }
            for (key, new) in over {
                let (old, shape) = (base.remove(&key), shape.of_key(&key).unwrap_or(&Shape::Any));
                base.insert(key, merged(old.unwrap_or_default(), new, shape));
            }
            base.into()
        }
        (Value::Array(base), Value::Array(over), shape) => {
            let identity =
                if let Shape::List(_, identity) = shape { *identity } else { Value::to_string };
            let (mut all, mut places) = (Vec::new(), BTreeMap::new());
            for item in base.into_iter().chain(over) {
                let place = *places.entry(identity(&item)).or_insert(all.len());
                if place == all.len() { all.push(item) } else { all[place] = item }
            }
            all.into()
        }
        (_, over, _) => over,
    }
}
