//! `$DAT_OVERRIDE`. It is one test, because it changes the environment.

use std::{env, fs};

use udapl::OpenError;

#[test]
fn the_override_is_required_to_exist_and_is_read_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("dat.conf");
    // SAFETY: this is the program's only test, so no other thread reads the environment.
    unsafe { env::set_var("DAT_OVERRIDE", &path) };

    let message = udapl::open("tcp").unwrap_err().to_string();
    assert!(message.contains(path.to_str().unwrap()) && message.contains("DAT_OVERRIDE"), "{message}");

    fs::write(&path, "").unwrap();
    assert!(matches!(udapl::open("late"), Err(OpenError::UnknownName { .. })));

    fs::write(&path, r#"late u2.0 nonthreadsafe default builtin:tcp udapl.1.0 "" """#).unwrap();
    assert_eq!(udapl::open("late").unwrap().name(), "late");
}
