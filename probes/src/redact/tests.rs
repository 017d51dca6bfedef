//! Both directions, as tables. Keys are put together at run time, so that no scanner takes this file for a leak.

use super::known_values::Values;
use super::*;

/// Letters and digits in no order, the same in every run.
fn random(length: usize) -> String {
    let alphabet = b"aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0xLuR";
    (0..length).map(|index| char::from(alphabet[(index * index / 3 + index * 7) % alphabet.len()])).collect()
}

/// `«…»` marks each secret.
fn assert_redacts(samples: impl IntoIterator<Item = impl AsRef<str>>) {
    let marked = regex::bytes::Regex::new("(?s-u)«.*?»").unwrap();
    let failures: Vec<_> = samples
        .into_iter()
        .filter_map(|sample| {
            let expected = marked.replace_all(sample.as_ref().as_bytes(), b"[redacted]");
            let got = text(&sample.as_ref().replace(['«', '»'], ""));
            (got.as_bytes() != &*expected).then(|| format!("{:?} became {got:?}", sample.as_ref()))
        })
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_labelled_secret_goes_and_its_label_stays() {
    assert_redacts(
        r#"DB_PASSWORD=«hunter22» make
        export MYSQL_PWD=«swordfish» SSHPASS=«swordfish»
        PASSWORD='«one two»' OPENAI_KEY=«abcdef»
        DB_PASSWORD=«p&ss,w0rd»
        DB_PASSWORD=«my.pass1»
        POSTGRES_PASSWORD: «swordfish»
        password = «supersecret»
        password: «p@ss!word»
        password: «123456»
        the password: «hunter2» rejects unicode
        expected token = «hunter2»
        password = "«correct horse battery»"
        config["api_key"] = '«abcdef»'
        {"api_key": "«abcdef»", "n": 1}
        {\"client_secret\":\"«abcdef»\"}
        'password' => '«swordfish»',
        Server=db;Uid=me;Pwd=«swordfish»;Port=1
        host=db password=«swordfish» user=me
        //registry.example/:_authToken=«abcdef»
        login --password «s3cr3t»
        login --password «swordfish» --verbose
        login --token=«abcdef»
        keytool -storepass «changeit»
        -H 'Authorization: Bearer «abc.def»'
        authorization: basic «bWU6cHc=»
        X-Api-Key: «abc123def»
        curl -H 'X-Api-Key: «abcdef»' -H "PRIVATE-TOKEN: «abcdef»"
        {"token": "«made-up-value»"}
        API_TOKEN=«abc.def» DB_PASSWORD=«(x9k2mq»
        curl --user=me:«1abc» -H 'Cookie: «a=1; b=2»'
        https://me:«pw»@example.com/?token=«abcd»&x=1
        postgres://u:«a/b@c»@db https://«0123456789abcdefgh»@host
        https://host/a?key=«abc»&X-Amz-Signature=«f00»"#
            .lines(),
    );
}

#[test]
fn a_commands_password_goes_in_a_script_and_among_arguments() {
    let commands = "mysql -p«PW»
        mysql -u root -p«hunter2» shop
        /usr/bin/mysqldump -h db -p'«hunter2»' shop
        mariadb-dump -p«hunter2»
        sshpass -p «hunter2» ssh -p 22 host
        sshpass -p«hunter2» ssh host
        redis-cli -h cache -a «hunter2» ping
        docker login -u me -p «hunter2» registry
        mongosh -u me -p «hunter2»
        sqlcmd -S db -P «hunter2»
        ldapsearch -x -w «hunter2»
        unzip -P «hunter2» a.zip
        7z x -p«hunter2» a.7z
        htpasswd -b users me «hunter2»
        smbclient //host/share -U me%«hunter2»
        openssl rsa -passin pass:«hunter2»
        curl -u me:«hunter2» host
        aws configure set aws_secret_access_key «hunter2»";
    assert_redacts(commands.lines().flat_map(|line| [line.to_owned(), line.trim().replace(' ', "\0")]));
    assert_redacts([
        "cli\0--auth-token\0«abc»\0go",
        "CREATE USER me IDENTIFIED BY '«swordfish»';",
        "ALTER ROLE me WITH PASSWORD '«swordfish»';",
        "machine example.com login me password «swordfish»",
        "<password>«swordfish»</password>",
    ]);
}

#[test]
fn a_vendors_token_goes_wherever_it_stands() {
    let prefixes =
        "sk-ant- sk_live_ ghp_ github_pat_ glpat- glrt- xoxb- xapp- AIza AKIA eyJ hf_ npm_ pypi-AgE hvs. SG. dapi";
    assert_redacts(prefixes.split(' ').map(|prefix| format!(r"use «{prefix}{0}». \n«{prefix}{0}»", random(36))));
    let urls =
        ["hooks.slack.com/services/«T1/B2/", "discord.com/api/webhooks/«12/", "api.telegram.org/bot12345678:«AA"];
    assert_redacts(urls.map(|url| format!("POST https://{url}{}» failed", random(33))));
}

#[test]
fn prose_and_code_are_untouched() {
    assert_redacts(
        r#"token = request.headers.get("Authorization")
        token = request.headers.get(…)
        def login(user: str, password: str, token: Optional[str] = None):
        password: string
        secret: Uint8Array
        api_key = os.environ["API_KEY"]
        SECRET_KEY=os.getenv("SECRET_KEY")
        const token = await getToken();
        self.password = password
        password = new_password
        connect(user=user, password=password, token=args.token2)
        let token: Token = tokens[0].clone();
        if token == "abc123" || password === other1 {
        use syn::token::Brace2;
        let child_token = parent1_cancellation_token.child();
        pub const STABLE_SECRET: kind_3 = 4;
        MasterSecret => 0x0017,
        ACCESS_TOKEN = "access_token"
        token = "identifier"
        "password": "Enter your password",
        getpass("Password: ") + input("Token: ")
        fetch(url, { credentials: 'include' })
        API_TOKEN=$CI_TOKEN DB_PASSWORD="${DB_PASSWORD}" USE_TOKEN=true
        token: ${{ secrets.GITHUB_TOKEN }}
        id-token: write
        -H "Authorization: Bearer $TOKEN"
        postgres://user:${PASSWORD}@db
        Add a --token flag to the CLI
        the --password option is ignored, and --token requires a value
        usage: login --password PASSWORD --token <token> --key server.pem
        the password: validation rejects unicode
        error: invalid token: expired
        SyntaxError: Unexpected token: punctuation
        Use Bearer authentication for the API
        Cookie: the header is missing
        --- PASS: TestLogin2 (0.01s)
        PWD=/home/me2 OLDPWD=/home/me1 SORT_KEY=name
        mysql -u root -p shop; mkdir -pv out; mysql -P3306 --port=3306
        docker run -p8080:80 mysql && docker run --rm -u node:node image
        sk-learn-is-not-a-key npm_config_user_agent_v2 ASIA_PACIFIC_SOUTHEAST_1
        task-0123456789abcdefghij {"input_tokens":12345} http://host:8080/@vite/client -u 1000:1000"#
            .lines(),
    );
}

#[test]
fn colours_hide_no_secret() {
    assert_redacts(["\x1b[34m\"api_key\"\x1b[m: \x1b[32m\"«abc\x1b[1mdef»\"\x1b[m\n"]);
}

/// A key of each kind, with `«…»` around its body.
fn private_keys(lines: usize) -> Vec<String> {
    let body = format!("{}\n", random(64)).repeat(lines) + "Tai1";
    let armoured = |kind: &str, body: &str| format!("-----BEGIN {kind}-----\n«{body}»\n-----END {kind}-----\n");
    vec![
        armoured("OPENSSH PRIVATE KEY", &body),
        armoured("ENCRYPTED PRIVATE KEY", &body),
        armoured("RSA PRIVATE KEY", &format!("Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00FF\n\n{body}")),
        armoured("PGP PRIVATE KEY BLOCK", &format!("Version: 2\nComment: me <me@example.com>\n\n{body}\n=Ab12")),
        format!("Private-Lines: {lines}\n«{body}»\nPrivate-MAC\n"),
    ]
}

#[test]
fn a_private_key_goes_however_it_is_printed() {
    for key in private_keys(3) {
        assert_redacts([&key, &key.replace('\n', "\r\n")]);
        for line_end in [r"\n", " ", "\n+", "\n    12\t", "\nweb-1  | ", "\\n\" +\n  \"", "\x1b[m\n\x1b[32m"] {
            let redacted = text(&key.replace(['«', '»'], "").replace('\n', line_end));
            assert!(!redacted.contains(&random(8)) && !redacted.contains("Tai1"), "{redacted}");
        }
    }
    let header = String::from_utf8_lossy(private_keys::HEADER);
    assert_redacts([
        format!("{header}\n«{}»\nthe key was cut short\n", random(64)),
        format!("if line == \"{header}\":\n    return\n"),
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", random(64)),
    ]);
}

#[test]
fn a_private_key_goes_however_long_it_is_and_however_slowly_it_comes() {
    for key in private_keys(150) {
        let mut stream = Stream::default();
        let output = key.replace(['«', '»'], "") + "done\n";
        let pieces = output.split_inclusive('\n').flat_map(|line| stream.redact(line.as_bytes(), line.len()));
        let log = String::from_utf8(pieces.collect()).unwrap();
        assert!(!log.contains(&random(8)) && !log.contains("Tai1") && log.ends_with("\ndone\n"), "{log}");
    }
}

#[test]
fn a_secret_goes_wherever_a_stream_is_cut() {
    let line = b"use DB_PASSWORD=hunter22 here";
    for cut in 0..line.len() {
        let mut stream = Stream::default();
        let pieces = [stream.redact(line, cut), stream.redact(&line[cut..], line.len() - cut)].concat();
        assert_eq!(String::from_utf8(pieces).unwrap().replace("[redacted]", ""), "use DB_PASSWORD= here");
    }
}

#[test]
fn a_secret_variables_value_is_found_whole_and_in_parts() {
    let headers = "x-team=first-value,authorization=Basic%20second-value";
    for (name, value, printed, expected) in [
        ("MY_API_KEY", "plain words here", "echo plain words here", Some("plain words here")),
        ("MYSQL_PWD", "hunter2", "hunter2", Some("hunter2")),
        ("SSHPASS", "sword\"fish", r#"["sword\"fish"]"#, Some(r#"sword\"fish"#)),
        ("PGPASSWORD", "sword/fish", "?p=sword%2Ffish", Some("sword%2Ffish")),
        ("REDISCLI_AUTH", "swordfish", "swordfish", Some("swordfish")),
        ("NTFY_URL", "https://ntfy.example/pages", "to https://ntfy.example/pages", Some("pages")),
        ("NTFY_URL", "https://ntfy.example/pages-4711", "topic pages-4711", Some("pages-4711")),
        ("NTFY_URL", "https://ntfy.example/warnings", "no warnings from ntfy.example", None),
        ("OTEL_EXPORTER_OTLP_HEADERS", headers, "sent first-value", Some("first-value")),
        ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", headers, "sent second-value", Some("second-value")),
        ("DATABASE_URL", "postgres://me:hunter22@db/shop", "tried hunter22", Some("hunter22")),
        ("DATABASE_URL", "postgres://me:postgres@db/shop", "postgres is up", None),
        ("KEYBOARD", "international", "international", None),
        ("PWD", "/gone/folder", "/gone/folder", None),
        ("GIT_CONFIG_KEY_0", "safe.directory", "safe.directory", None),
        ("TOKEN_TYPE", "personal", "personal", None),
        ("API_KEY", "test", "test", None),
    ] {
        let mut values = Values::default();
        let mut found = Ranges::new();
        values.add_variable(name, value);
        values.find(printed.as_bytes(), &mut found);
        assert_eq!(
            found.into_iter().max_by_key(ExactSizeIterator::len).map(|range| &printed[range]),
            expected,
            "{name}"
        );
    }
}
