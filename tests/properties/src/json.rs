//! JSON values, and the many ways to write one.

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::Value;

use crate::Choices;

/// For [`damaged`](crate::damaged).
pub const FRAGMENTS: &[&[u8]] = &[
    b"\"",
    b"\\",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b"\n",
    b"null",
    b"-",
    b"e999",
    b"99999999999999999999",
    b"\\ud800",
    b"\\u0000",
    b"\xff",
];

/// Small values whose strings and names come from `text`. Their numbers are whole.
pub fn value(text: impl Strategy<Value = String> + Clone + 'static) -> BoxedStrategy<Value> {
    let scalar = prop_oneof![
        1 => Just(Value::Null),
        1 => any::<bool>().prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        4 => text.clone().prop_map(Value::from),
    ];
    let nested = scalar.prop_recursive(3, 8, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from_iter),
            vec((text.clone(), inner), 0..3).prop_map(Value::from_iter),
        ]
    });
    nested.boxed()
}

/// `value` with any spacing, any escapes and its members in any order.
pub fn spell(value: &Value, choices: &Choices) -> String {
    let space = || choices.pick(&["", "", " ", "\n", "\r\n\t"]);
    let text = match value {
        Value::String(text) => quote(text, choices),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spell(item, choices)).collect();
            format!("[{}{}]", items.join(","), space())
        }
        Value::Object(members) => {
            let members = members.iter().map(|(name, value)| {
                format!("{}{}:{}", quote(name, choices), space(), spell(value, choices))
            });
            format!("{{{}{}}}", choices.shuffled(members).join(","), space())
        }
        _ => value.to_string(),
    };
    [space(), &text, space()].concat()
}

fn quote(text: &str, choices: &Choices) -> String {
    if !choices.one_in(4) {
        return Value::from(text).to_string();
    }
    let escapes: String = text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
    format!("\"{escapes}\"")
}
