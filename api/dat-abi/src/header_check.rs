//! Has the C compiler compare everything in this crate with the system's headers (Debian: libdapl-dev).

use std::process::Command;

use crate::{DAT_PROVIDER, ENUMERATIONS, FUNCTIONS, NUMBERS, RECORDS};

pub struct Record {
    pub name: &'static str,
    pub size: usize,
    pub align: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

const PRELUDE: &str = "
#include <netinet/in.h>
#include <dat2/udat.h>
#include <dat2/dat_registry.h>
#include <dat2/dat_ib_extensions.h>
typedef DAT_UINT32 u32;
typedef DAT_UINT64 u64;
typedef char c_char;
typedef int c_int;
typedef void c_void;
typedef __typeof__(((DAT_CNO_PARAM *)0)->proxy) DAT_CNO_PROXY;
";

/// The compiler's complaints, if any of these C conditions is false.
fn refuted(conditions: &[String]) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("check.c");
    let checks: String = conditions.iter().map(|check| format!("_Static_assert({check}, \"{check}\");\n")).collect();
    std::fs::write(&file, format!("{PRELUDE}{checks}")).unwrap();
    // A cross-build names its own.
    let compiler = std::env::var_os("HEADER_CHECK_CC").unwrap_or("cc".into());
    let output = Command::new(compiler).args(["-fsyntax-only", "-w"]).arg(&file).output().expect("cannot run cc");
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

fn assert_in_c(conditions: &[String]) {
    if let Some(complaints) = refuted(conditions) {
        panic!("{complaints}");
    }
}

fn c_type(rust: &str) -> String {
    match rust.trim_start_matches('*').split_whitespace().collect::<Vec<_>>()[..] {
        ["mut", target] => format!("{target} *"),
        ["const", target] => format!("const {target} *"),
        _ => rust.to_owned(),
    }
}

#[test]
fn a_wrong_value_is_noticed() {
    assert!(refuted(&["sizeof(DAT_EVENT) == 1".into()]).is_some_and(|complaint| complaint.contains("DAT_EVENT")));
}

#[test]
fn constants_match() {
    let mut conditions: Vec<_> = NUMBERS.iter().map(|(name, value)| format!("(long)({name}) == {value}")).collect();
    for (name, values) in ENUMERATIONS {
        conditions.push(format!("sizeof({name}) == 4"));
        conditions.extend(values.iter().map(|(value, name)| format!("{} == {value}", name.to_str().unwrap())));
    }
    assert_in_c(&conditions);
}

#[test]
fn records_match() {
    let mut conditions = Vec::new();
    for Record { name, size, align, fields } in RECORDS {
        conditions.push(format!("sizeof({name}) == {size} && _Alignof({name}) == {align}"));
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            conditions
                .push(format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    assert_in_c(&conditions);
}

#[test]
fn the_provider_table_matches() {
    let mut conditions = vec![format!("sizeof(DAT_PROVIDER) == {}", size_of::<DAT_PROVIDER>())];
    for (field, offset, arguments) in FUNCTIONS {
        let arguments = arguments.iter().map(|argument| c_type(argument)).collect::<Vec<_>>().join(", ");
        conditions.push(format!("offsetof(DAT_PROVIDER, {field}) == {offset}"));
        conditions.push(format!(
            "__builtin_types_compatible_p(__typeof__(((DAT_PROVIDER *)0)->{field}), DAT_RETURN (*)({arguments}))"
        ));
    }
    assert_in_c(&conditions);
}
