//! The web page, in Chromium.

use crate::support::*;

fn drive(screen: &str) {
    let sandbox = Sandbox::with_repository();
    sandbox.write("../login.toml", "restart = { retries = 1, backoff = '10ms' }\nverify = [{ command = 'echo \"<script>alert(2)</script>\"; false' }]");
    let agent =
        r#"echo '<img src=x onerror=alert(1)>'; seq -s '' 300; ! grep 'A person' "$LOOPWARDEN_FEEDBACK" || sleep 600"#;
    sandbox.run("--detach --task login --policy ../login.toml", agent);
    sandbox.run("--detach --task draft --set scope.autonomy=draft", "true");
    sandbox.run("--task late --set run.deadline=100ms", "sleep 600");
    let served = sandbox.serve("");
    sandbox.node("page.mjs", &format!("{} {} {screen}", served.url, served.token.trim_start_matches("Bearer ")));
    assert_eq!(sandbox.json("show draft")["review"], "approved");
}

#[test]
fn on_a_phone() {
    drive("360 740 dark");
}

#[test]
fn on_a_desktop() {
    drive("1440 900 light");
}
