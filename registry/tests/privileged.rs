//! A program that has more privilege than its caller, played by a set-gid copy of this one.

#[cfg(not(target_os = "linux"))]
fn main() {}

#[cfg(target_os = "linux")]
fn main() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
    use std::process::Command;
    use std::{env, fs};

    use libtest_mimic::{Arguments, Trial};

    const AS_CHILD: &str = "--read-dat-conf";

    if env::args().any(|argument| argument == AS_CHILD) {
        // SAFETY: the call has no preconditions.
        let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        let obeys = udapl::conf::DatConf::load().unwrap().names().contains(&"planted");
        return print!("privileged: {is_privileged}, obeys: {obeys}");
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (program, conf) = (folder.path().join("program"), folder.path().join("dat.conf"));
    fs::copy(env::current_exe().unwrap(), &program).unwrap();
    fs::write(&conf, r#"planted u2.0 nonthreadsafe default builtin:tcp udapl.1.0 "" """#).unwrap();
    let run = || {
        let output = Command::new(&program).arg(AS_CHILD).env("DAT_OVERRIDE", &conf).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let plain = run();
    // Only root can give the file away, and a file system may ignore the bit.
    if chown(&program, None, Some(program.metadata().unwrap().gid() + 1)).is_ok() {
        fs::set_permissions(&program, fs::Permissions::from_mode(0o2755)).unwrap();
    }
    let privileged = run();
    drop(folder);
    let cannot_run = privileged.starts_with("privileged: false");
    let trial = Trial::test("a_set_gid_program_ignores_the_override (needs root)", move || {
        assert_eq!([plain, privileged], ["privileged: false, obeys: true", "privileged: true, obeys: false"]);
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(cannot_run)]).exit();
}
