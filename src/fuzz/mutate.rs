//! Damages a valid sample a little, so that most of it still gets past the first check.

use fastrand::Rng;
use serde_json::{Value, json};

use super::pick;

#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "", " ", ",", ", ", ".", ":", "::", "/", "-", "–", "=", "!=", "!", "(", ")", " in ", "\"", "[", "{", "*", "&", "\\",
    "\n", "\0", "\x1b[2J", "\u{202e}", "é", "💥", "+", "0", "-1", "/0", "/31", "/33", "/128", "255", "256", "ffff",
    "4294967295", "18446744073709551616", "0.0.0.0", "255.255.255.255", "::ffff:", "ffff:ffff:ffff:ffff", "////////",
];

pub fn bytes(rng: &mut Rng, sample: &[u8]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.u8(1..=3) {
        let start = rng.usize(..=bytes.len());
        let span = start..bytes.len().min(start + *pick(rng, &[0, 1, 1, 1, 2, 4, 16]));
        let replacement = match rng.u8(..8) {
            0 => bytes[span.clone()].iter().map(|byte| byte ^ 1 << rng.u8(..8)).collect(),
            1 => span.clone().map(|_| rng.u8(..)).collect(),
            2 => vec![*pick(rng, &[0, 1, 0x7f, 0x80, 0xff]); span.len()],
            3 => bytes[span.clone()].repeat(*pick(rng, &[2, 3, 300])),
            4 => sample.iter().skip(rng.usize(..=sample.len())).take(rng.usize(..24)).copied().collect(),
            5 if rng.bool() => {
                bytes.truncate(start);
                continue;
            }
            _ => pick(rng, TOKENS).as_bytes().to_vec(),
        };
        bytes.splice(span, replacement);
    }
    bytes
}

pub fn text(rng: &mut Rng, sample: &str) -> String {
    String::from_utf8_lossy(&bytes(rng, sample.as_bytes())).into_owned()
}

/// Mostly well-formed, as the API server would pass it on. JSON within a string is damaged as JSON.
pub fn json(rng: &mut Rng, sample: &Value) -> String {
    if rng.u8(..10) == 0 {
        return text(rng, &sample.to_string());
    }
    let mut value = sample.clone();
    (0..rng.u8(1..=3)).for_each(|_| damage(rng, &mut value));
    value.to_string()
}

fn damage(rng: &mut Rng, value: &mut Value) {
    let whole = rng.u8(..16) == 0;
    match value {
        Value::Object(fields) if !whole && !fields.is_empty() => {
            let key = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            if rng.u8(..10) == 0 { _ = fields.remove(&key) } else { damage(rng, &mut fields[&key]) }
        }
        Value::Array(items) if !whole && !items.is_empty() => {
            let index = rng.usize(..items.len());
            match rng.u8(..10) {
                0 => _ = items.remove(index),
                1 if items.len() < 8 => items.extend(vec![items[index].clone(); *pick(rng, &[1, 1, 40])]),
                _ => damage(rng, &mut items[index]),
            }
        }
        Value::String(string) if !whole => {
            *string = match serde_json::from_str(string) {
                Ok(inner @ (Value::Object(_) | Value::Array(_))) => json(rng, &inner),
                _ => text(rng, string),
            }
        }
        Value::Bool(flag) if !whole => *flag = !*flag,
        Value::Number(_) if !whole => {
            let edges = [0, 1, -1, 65_535, 65_536, i32::MIN.into(), i32::MAX.into(), u32::MAX.into(), i64::MAX];
            *value = json!(pick(rng, &edges));
        }
        _ => *value = pick(rng, &[json!(null), json!([]), json!({}), json!(""), json!(u64::MAX), json!(0.5)]).clone(),
    }
}
