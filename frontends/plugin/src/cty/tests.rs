use bytes::Bytes;
use proptest::prelude::*;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tflatch_properties::{check, check_both_ways, choices, damaged, json, text, within_memory};

use super::*;

fn pack(json: &str, r#type: Value) -> Result<Vec<u8>, Mismatch> {
    let mut packer = Packer::default();
    packer.json(serde_json::from_str::<&RawValue>(json).unwrap(), &r#type.try_into().unwrap())?;
    Ok(packer.finish())
}

fn type_of(value: &Value) -> Type {
    match value {
        Value::Null => Type::Dynamic,
        Value::Bool(_) => Type::Bool,
        Value::Number(_) => Type::Number,
        Value::String(_) => Type::String,
        Value::Array(items) => Type::Tuple(items.iter().map(type_of).collect()),
        Value::Object(members) => {
            Type::Object(members.iter().map(|(name, v)| (name.clone(), type_of(v))).collect())
        }
    }
}

#[test]
fn a_value_survives_however_its_json_is_written() {
    check(300, (json::value(text()), choices()), |(value, choices)| {
        let r#type = type_of(&value);
        assert_eq!(serde_json::from_str::<Type>(&r#type.to_string()).unwrap(), r#type);
        let block = json!({ "own": value, "any": { "type": r#type.to_json(), "value": value } });
        let block_type = json!(["object", { "own": r#type.to_json(), "any": "dynamic" }]);
        let given = unpack(&pack(&json::spell(&block, &choices), block_type).unwrap().into());
        let given = given.unwrap();
        assert_eq!([&given["own"].value, &given["any"].value], [&value; 2]);
        assert!(given.values().all(|given| given.is_known));
    });
}

#[test]
fn a_number_that_is_no_small_integer_keeps_its_digits() {
    assert_eq!(pack("-3", json!("number")).unwrap(), [0xfd]);
    for number in ["0.1", "9223372036854775808", "-1e400"] {
        let expected = [&[0xa0 + number.len() as u8], number.as_bytes()].concat();
        assert_eq!(pack(number, json!("number")).unwrap(), expected);
    }
}

#[test]
fn a_value_of_another_type_is_refused() {
    let cases = [
        ("1", json!("string")),
        ("\"1\"", json!("number")),
        ("0", json!("bool")),
        ("1", json!("dynamic")),
        ("{}", json!(["set", "bool"])),
        ("[]", json!(["map", "bool"])),
        ("[true]", json!(["tuple", []])),
        ("[]", json!(["tuple", ["bool"]])),
        ("{\"spare\":1}", json!(["object", {}])),
    ];
    for (value, r#type) in cases {
        assert_eq!(pack(value, r#type), Err(Mismatch), "{value}");
    }
    assert_eq!(pack("{}", json!(["object", { "a": "bool" }, ["a"]])).unwrap(), b"\x81\xa1a\xc0");
}

#[test]
fn nesting_has_a_limit() {
    let open = r#"{"type":"dynamic","value":"#.repeat(1000);
    assert_eq!(pack(&format!("{open}null{}", "}".repeat(1000)), json!("dynamic")), Err(Mismatch));
    assert!(unpack(&[&b"\x81\xa1a"[..], &[0x91; 100_000], b"\xc0"].concat().into()).is_none());
}

#[test]
fn what_is_unknown_is_left_out() {
    // { o = { a = 1, b = ?, c = [1, ?] }, k = 1 }; the second unknown is a refined one.
    let bytes =
        b"\x82\xa1o\x83\xa1a\x01\xa1b\xd4\0\0\xa1c\x92\x01\xc7\x03\x0c\x81\x01\xc2\xa1k\x01";
    let given = unpack(&Bytes::from_static(bytes)).unwrap();
    assert_eq!((&given["o"].value, given["o"].is_known), (&json!({ "a": 1 }), false));
    assert_eq!((&given["k"].packed[..], given["k"].is_known), (&[1][..], true));
}

#[test]
fn damaged_arguments_cause_no_panic_and_take_little_memory() {
    const HUGE: &[&[u8]] =
        &[b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xff"];
    let json = r#"{"a":{"type":["map",["list","string"]],"value":{"b":["cdefghijk"]}},"n":300}"#;
    let sample = pack(json, json!(["object", { "a": "dynamic", "n": "number" }])).unwrap();
    check_both_ways(2000, damaged(vec![sample], HUGE).prop_map(Bytes::from), |bytes| {
        within_memory(1 << 20, || unpack(&bytes).is_some())
    });
}
