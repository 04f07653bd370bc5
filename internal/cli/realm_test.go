package cli

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// serve starts a server on a free port, and returns it with a shell that uses it.
func serve(t *testing.T, args ...string) (*job, shell) {
	t.Helper()
	j := newShell(t, "").start(append([]string{"serve", "--listen", "127.0.0.1:0"}, args...)...)
	j.await(&j.stdout, "\n")
	return j, newShell(t, strings.TrimPrefix(strings.TrimSpace(j.stdout.String()), "listening on "))
}

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestServeStoresByDefault(t *testing.T) {
	t.Chdir(t.TempDir())
	server, sh := serve(t)
	sh.ok("publish", "-q", "jobs", "kept")
	sh.start("serve", "--listen", "127.0.0.1:0").exits(ExitFailure).prints("").says("ferry-data")
	sh.start("serve", "--in-memory", "--listen", strings.TrimPrefix(sh.url, "realm://")).exits(ExitFailure).says("another port")
	server.stop().exits(ExitOK).says(`"msg":"stopped"`)

	server, sh = serve(t, "--data", "ferry-data")
	sh.start("subscribe", "-q", "jobs", "-n", "1").exits(ExitOK).prints("kept\n")
	server.stop().exits(ExitOK)
}

func TestServeSaysWhatIsWrongWithItsData(t *testing.T) {
	t.Parallel()
	try := func(data string) *job {
		return newShell(t, "").start("serve", "--listen", "127.0.0.1:0", "--data", data).exits(ExitFailure).prints("")
	}
	try(writeFile(t, "")).says("--data takes a directory")

	data := t.TempDir()
	first, _ := serve(t, "--data", data)
	try(data).says("in use by another server")
	first.stop().exits(ExitOK)
	if err := os.WriteFile(filepath.Join(data, "ferry.db"), []byte(strings.Repeat("junk", 10_000)), 0o600); err != nil {
		t.Fatal(err)
	}
	try(data).says("damaged", "backup")
}

func TestServeRefusesToBeExposed(t *testing.T) {
	t.Chdir(t.TempDir())
	newShell(t, "").start("serve", "--listen", "0.0.0.0:0").exits(ExitUsage).prints("").says("--allow-unauthenticated")
	if left := must(os.ReadDir(".")); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
	if config := must(new(app).serverConfig(serveFlags{allowUnauthenticated: true})); !config.AllowUnauthenticated {
		t.Error("--allow-unauthenticated does not reach the server")
	}
	if got := serverURL(&net.TCPAddr{IP: net.IPv6unspecified, Port: 7}, true); got != "realms://localhost:7" {
		t.Errorf("the URL of every interface is %q", got)
	}
}

func selfSigned(t *testing.T) (certFile, keyFile string) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	save := func(kind string, der []byte) string {
		return writeFile(t, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	return save("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, template, template, public, private))),
		save("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(private)))
}

func TestTLS(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	_, sh := serve(t, "--in-memory", "--tls-cert", cert, "--tls-key", key)
	if !strings.HasPrefix(sh.url, "realms://") {
		t.Fatalf("it listens on %s", sh.url)
	}
	sh.ok("publish", "-q", "jobs", "--tls-ca", cert, "hi")
	sh.start("inspect", "jobs").exits(ExitUnavailable).says("--tls-ca")
	sh.start("realm", "ask", "--client-id", "me").exits(ExitUnavailable).says("--tls-ca")
	sh.start("inspect", "jobs", "--tls-ca", cert, "--url", strings.Replace(sh.url, "realms", "realm", 1)).exits(ExitUsage).says("--tls flags")
	sh.start("inspect", "jobs", "--tls-ca", key).exits(ExitUsage).says("no certificate")
}

func guarded(t *testing.T) (anyone, admin shell, as func(token string) shell) {
	_, anyone = serve(t, "--in-memory", "--config", writeFile(t, `{"auth": {"enabled": true,
		"tokens": [{"token": "admin-secret", "realm": "*", "role": "admin"}],
		"realms": {"acme": {"manager_key": "manager-secret"}}}}`))
	as = func(token string) shell {
		return newShell(t, strings.Replace(anyone.url, "://", "://"+strings.TrimSpace(token)+"@", 1))
	}
	return anyone, as("admin-secret"), as
}

func TestBenchNeedsQueues(t *testing.T) {
	t.Parallel()
	_, sh := serve(t, "--in-memory")
	sh.start("bench", "--url", sh.url+"?compat=tyo").exits(ExitUsage).says("has only topics")
}

func TestTokens(t *testing.T) {
	t.Parallel()
	anyone, admin, as := guarded(t)
	anyone.start("publish", "-q", "jobs", "hi").exits(ExitUnauthorized).says("realm://TOKEN@HOST")
	anyone.start("realm", "token", "issue", "--realm", "acme").exits(ExitUnauthorized).says("FERRY_SECRET")
	as("wrong").start("realm", "token", "list").exits(ExitUnauthorized)
	newShell(t, "amqp://"+deadAddress(t)).start("realm", "token", "list").exits(ExitUsage).says("rabbitmqctl")

	token := admin.ok("realm", "token", "issue", "--realm", "acme", "--client-id", "billing")
	as(token).ok("publish", "-q", "jobs", "hi")
	as(token).ok("bench", "--count", "10")
	if list := admin.ok("realm", "token", "list", "--realm", "acme"); !strings.Contains(list, "billing") || strings.Contains(list, token) {
		t.Errorf("listed:\n%s", list)
	}
	subscriber := as(token).subscribe("-t", "news")
	admin.ok("realm", "token", "revoke", "--realm", "acme", "--client-id", "billing")
	subscriber.exits(ExitUnauthorized).says("no longer admits")
	as(token).start("publish", "-q", "jobs", "hi").exits(ExitUnauthorized)
	admin.start("realm", "token", "revoke", "--realm", "acme", "--client-id", "billing").exits(ExitNotFound).says("token list")
	admin.start("realm", "token", "issue").exits(ExitUsage).says("--realm")

	secretFile := writeFile(t, "\uFEFFmanager-secret\r\n")
	token = records(t, anyone.ok("realm", "token", "issue", "--realm", "acme", "--role", "consumer", "--secret-file", secretFile, "--json"))[0].Token
	as(token).start("publish", "-q", "jobs", "hi").exits(ExitUnauthorized)
	as(token).start("subscribe", "-q", "jobs", "-n", "1").exits(ExitOK).prints("hi\n")
	env := Env{Stdin: strings.NewReader(token + "\n"), Getenv: func(name string) string {
		return map[string]string{"FERRY_URL": anyone.url, "FERRY_SECRET": "admin-secret"}[name]
	}}
	anyone.startIn(env, "realm", "token", "revoke", "--stdin").exits(ExitOK)
	as(token).start("subscribe", "-q", "jobs").exits(ExitUnauthorized)
	newShell(t, admin.url+"/acme").holds("jobs", messaging.QueueInfo{})
}

func TestRequests(t *testing.T) {
	t.Parallel()
	anyone, admin, as := guarded(t)
	admin.start("realm", "requests").exits(ExitOK).prints("").says("no request is pending")
	welcome := anyone.start("realm", "ask", "--realm", "acme", "--client-id", "sensor").says("waiting")
	stranger := anyone.start("realm", "ask", "--realm", "acme", "--client-id", "stranger", "--client-name", "\u202e\x1b[2J").says("waiting")
	if table := admin.ok("realm", "requests"); !strings.Contains(table, `"\u202e\x1b[2J"`) {
		t.Errorf("listed:\n%q", table)
	}
	pending := records(t, admin.ok("realm", "requests", "--json"))

	admin.start("realm", "approve", pending[0].ID, "--role", "producer").exits(ExitOK).prints(`approved "sensor" for role producer in realm "acme"` + "\n")
	as(welcome.exits(ExitOK).stdout.String()).ok("publish", "-t", "readings", "21")
	admin.ok("realm", "reject", pending[1].ID, "--reason", "who are you")
	stranger.exits(ExitUnauthorized).prints("").says("who are you")
	admin.start("realm", "approve", pending[1].ID).exits(ExitNotFound)
}
