package cli

import (
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
)

func TestCall(t *testing.T) {
	eachTransport(t, func(sh shell) {
		sh.start("call", "-q", "echo", "hi").exits(ExitNotFound).says(`queue "echo" does not exist`)
		sh.handle("echo", func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			if len(d.Body) == 0 {
				return messaging.Drop, &messaging.RemoteError{Code: "empty", Message: "say something"}
			}
			return messaging.Ack, d.Reply(ctx, d.Message)
		})
		sh.feed("\xff\r\n\x00", "call", "-q", "echo").exits(ExitOK).prints("\xff\r\n\x00")
		if got := records(sh, sh.ok("call", "-q", "echo", "-H", "a=b", "--json", "hi"))[0]; got.Body != "hi" || got.Headers["a"] != "b" {
			sh.Errorf("got %+v", got)
		}
		sh.start("call", "-q", "echo", "").exits(ExitRemote).prints("").says("say something")

		server := sh.subscribe("-q", "ping", "--reply", "pong", "-n", "1")
		sh.start("call", "-q", "ping", "ping").exits(ExitOK).prints("pong")
		server.exits(ExitOK).prints("ping\n")
	})
}

func TestCallThatNobodyAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, _ := onMemory(t)
		sh.ok("publish", "-q", "idle", "hi")
		sh.start("call", "-q", "idle", "hi").exits(ExitUnconfirmed).says("timed out", "raise --timeout")
		j := sh.start("call", "-q", "idle", "hi")
		synctest.Wait()
		j.stop().exits(ExitInterrupted)
	})
}

func TestInspectAndDeadLetters(t *testing.T) {
	eachTransport(t, func(sh shell) {
		var dropped sync.WaitGroup
		dropped.Add(4)
		stop := sh.handle("jobs", func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			defer dropped.Done()
			return messaging.Drop, errors.New("bad " + string(d.Body))
		})
		sh.feed(numbers(1, 4), "publish", "-q", "jobs").exits(ExitOK)
		dropped.Wait()
		stop()
		sh.holds("jobs", messaging.QueueInfo{DeadLetters: 4})
		sh.start("inspect", "missing", "jobs").exits(ExitNotFound).says(`queue "missing" does not exist`).
			prints("QUEUE  MESSAGES  CONSUMERS  DEAD_LETTERS\njobs   0         0          4\n")
		sh.start("inspect", "--queue", "jobs", "--json").exits(ExitOK).prints(`{"queue":"jobs","messages":0,"consumers":0,"dead_letters":4}` + "\n")

		letters := records(sh, sh.ok("dlq", "list", "jobs", "--json", "--limit", "2"))
		if len(letters) != 2 || letters[1].Body != "2" || letters[1].Reason != "bad 2" || letters[1].Attempts != 1 {
			sh.Fatalf("listed %+v", letters)
		}
		if text := sh.ok("dlq", "list", "jobs"); !strings.Contains(text, `reason="bad 4"`) || !strings.HasSuffix(text, "  | 4\n") {
			sh.Errorf("listed:\n%s", text)
		}
		sh.start("dlq", "discard", "jobs").exits(ExitUsage).says("--all")
		sh.start("dlq", "discard", "jobs", "").exits(ExitUsage)
		sh.start("dlq", "discard", "-q", "jobs", letters[0].ID, "unknown", letters[0].ID).exits(ExitNotFound).
			prints("discarded 1 dead letter of queue \"jobs\"\n").says("1 ID matched no dead letter")
		sh.start("dlq", "replay", "jobs", letters[1].ID, "--json").exits(ExitOK).prints(`{"queue":"jobs","replayed":1}` + "\n")
		sh.start("dlq", "discard", "jobs", "--all").exits(ExitOK).prints("discarded 2 dead letters of queue \"jobs\"\n")
		sh.start("dlq", "replay", "jobs").exits(ExitOK).prints("replayed 0 dead letters of queue \"jobs\"\n")
		sh.start("dlq", "list", "jobs").exits(ExitOK).prints("").says("no dead letters")
		sh.start("dlq", "list", "missing").exits(ExitNotFound)
		sh.untouched("jobs", "2")
	})
}

func TestBench(t *testing.T) {
	eachTransport(t, func(sh shell) {
		if got := records(sh, sh.ok("bench", "--count", "1234", "--json"))[0]; got.Messages != 1234 {
			sh.Errorf("got %+v", got)
		}
	})
}

func TestBenchOnMemoryNeedsNoBroker(t *testing.T) {
	if text := newShell(t, "").ok("bench", "--url", "memory://bench", "--duration", "10ms"); !strings.Contains(text, "messages/s") {
		t.Errorf("got %q", text)
	}
}

func TestInterruptedBenchLeavesNoQueue(t *testing.T) {
	t.Parallel()
	vhost := rabbittest.Shared(t).Vhost(t)
	j := newShell(t, vhost.URL()).startIn(Env{StderrTerminal: true}, "bench", "--duration", "1h", "--publishers", "1", "--batch", "1")
	j.says("received ").stop().exits(ExitInterrupted).await(&j.stdout, "messages/s")
	eventually(t, func() bool { // the link's own queue goes a moment after it
		queues, err := vhost.Queues()
		return err == nil && len(queues) == 0
	})
}

func TestMistakes(t *testing.T) {
	for line, advice := range map[string]string{
		"":                                     "Usage:",
		"dlq":                                  "Usage:",
		"publsh --queue jobs hi":               "did you mean publish?",
		"send --queue jobs hi":                 "did you mean publish?",
		"dlq replya jobs":                      "did you mean replay?",
		"completion bsh":                       "did you mean bash",
		"publish -q a -5":                      "put -- before it",
		"publish hi":                           "exactly one of --queue, --topic and --exchange",
		"publish jobs hi":                      "--queue or --topic before an address",
		"publish -q a -t b hi":                 "exactly one of",
		"publish -q a --routing-key k hi":      "--routing-key needs --exchange",
		"publish -q a --file f hi":             "given twice",
		"publish -q a -":                       "--file -",
		"publish -q a -H trace hi":             "NAME=VALUE",
		"publish -q a -H a=1 -H a=2 hi":        "given twice",
		"publish -q a -H ferry-x=1 hi":         "reserved",
		"publish -q a --ttl 60 hi":             "with its unit",
		"publish -t a/# hi":                    "only a subscription takes a pattern",
		"publish -t a --existing hi":           "--mandatory",
		"publish -q a --url= hi":               "--url is empty",
		"publish -q a --url localhost:5672 hi": "has no scheme",
		"publish -q a --url memory:// hi":      "ferry serve",
		"publish -q a --tls-cert c.pem hi":     "give both",
		"subscribe -q a --url MEMORY://x":      "ferry serve",
		"subscribe":                            "--queue, --topic or --from",
		"subscribe jobs":                       "put --queue or --topic before",
		"subscribe -t a.*":                     `did you mean "a/+"`,
		"subscribe -t a --durable":             "--durable needs --name",
		"subscribe -q a --group g":             "--group is for --topic",
		"subscribe -t a --existing":            "needs --queue",
		"subscribe -q a --count 0":             "from 1 up",
		"subscribe -q a --cuont 1":             "unknown flag: --cuont",
		"inspect":                              "ferry inspect jobs",
		"dlq discard jobs id --all":            "not both",
		"realm token revoke":                   "--client-id, --hash or --stdin",
		"bench --size 99999999":                "at most",
		"bench --batch 99999999":               "lower one of them",
		"serve --in-memory --data d":           "takes no --data",
		"serve --log-level loud":               "debug, info",
		"serve --config missing.json":          "missing.json",
		"serve --listen 17352":                 "HOST:PORT",
	} {
		t.Run(line, func(t *testing.T) {
			sh, _ := onMemory(t)
			sh.start(strings.Fields(line)...).exits(ExitUsage).prints("").says(advice)
		})
	}
}

// deadAddress is an address of the test's own that refuses every link.
func deadAddress(t *testing.T) string {
	proxy := faultnet.Start(t, net.JoinHostPort("127.0.0.1", "0"))
	proxy.Down()
	return proxy.Addr()
}

func TestNoBroker(t *testing.T) {
	address := deadAddress(t)
	for _, scheme := range []string{"amqp", "realm"} {
		newShell(t, scheme+"://"+address).start("inspect", "jobs", "--connect-timeout", "200ms").
			exits(ExitUnavailable).says(address, "check that the broker is running")
	}
	defer func(url string) { defaultURL = url }(defaultURL)
	defaultURL = "realm://" + address
	newShell(t, "").start("inspect", "jobs", "--connect-timeout", "200ms").exits(ExitUnavailable).says(address, `"ferry serve"`, "FERRY_URL")
}

func TestRefusedCredentials(t *testing.T) {
	t.Parallel()
	url := rabbittest.Shared(t).Vhost(t).URLAs("nobody", "s3cret")
	if said := newShell(t, url).start("inspect", "jobs").exits(ExitUnauthorized).stderr.String(); strings.Contains(said, "s3cret") {
		t.Errorf("said %q", said)
	}
}

func TestSecretsAreNeverRepeated(t *testing.T) {
	shared, _ := onMemory(t)
	address := deadAddress(t)
	for _, url := range []string{"amqp://me:s3cret@" + address, "realm://s3cret@" + address + "/r?key=s3cret", "realm://" + address + "?key=s3cret"} {
		for _, args := range [][]string{
			{"--help"}, {"publish", "--help"}, {"dlq", "list", "--url", url, "--help"}, {"realm", "--help"},
			{"inspect", "jobs", "--connect-timeout", "20ms"},
			{url}, {"dlq", url}, {"subscribe", url}, {"publish", url, "hi"}, {"publish", "-url=" + url},
			{"subscribe", "--count", "--url=" + url}, {"serve", "--listen", url}, {"realm", "requests", url},
			{"inspect", url, "--url", shared.url},
		} {
			j := newShell(t, url).start(args...)
			<-j.done
			if output := j.stdout.String() + j.stderr.String(); output == "" || strings.Contains(output, "s3cret") {
				t.Errorf("ferry %q:\n%s", args, output)
			}
		}
	}
}

func TestHelpAndCompletion(t *testing.T) {
	sh := newShell(t, "")
	help := sh.ok("help", "exit-codes")
	for _, code := range []int{ExitFailure, ExitUsage, ExitUnavailable, ExitUnauthorized, ExitNotFound, ExitUnconfirmed, ExitRemote, ExitInterrupted, ExitClosedPipe} {
		if !strings.Contains(help, "\n  "+strconv.Itoa(code)+" ") {
			t.Errorf("help leaves out exit code %d", code)
		}
	}
	for want, args := range map[string][]string{
		"ferry version": {"version"}, `{"version":`: {"version", "--json"}, "__start_ferry": {"completion", "bash"},
		"replay": {"__complete", "dlq", "re"}, "--queue": {"__complete", "publish", "--qu"}, "debug": {"__complete", "serve", "--log-level", ""},
	} {
		if got := sh.ok(args...); !strings.Contains(got, want) {
			t.Errorf("ferry %q printed %q, want %q in it", args, got, want)
		}
	}
}
