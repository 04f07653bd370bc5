package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/internal/brokertest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/memory"
)

const patience = 60 * time.Second

func TestMain(m *testing.M) {
	// The command refuses memory://, which from a shell could be shared with
	// nobody. Here it is shared with the test, under another scheme.
	transport.Register("shared", func(url string, _ driver.Options) (driver.Connector, error) {
		return transport.Config{URL: strings.Replace(url, "shared", "memory", 1)}.Connector()
	})
	defaultURL = "realm://127.0.0.1:0" // no test may reach a server that the developer is running
	goleak.VerifyTestMain(m)
}

// A shell runs commands with FERRY_URL set.
type shell struct {
	*testing.T
	url string
}

func newShell(t *testing.T, url string) shell {
	return shell{t, strings.Replace(url, "memory://", "shared://", 1)}
}

func eachTransport(t *testing.T, test func(sh shell)) {
	t.Parallel()
	brokertest.Each(t, func(t *testing.T, url string) { test(newShell(t, url)) })
}

func onMemory(t *testing.T) (shell, *memory.Broker) {
	broker := memory.NewBroker()
	t.Cleanup(broker.Close)
	return newShell(t, broker.URL()), broker
}

// A stream collects a command's output.
type stream struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (s *stream) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *stream) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// A job is a command that has been started.
type job struct {
	t              *testing.T
	args           []string
	stdout, stderr stream
	interrupt      context.CancelFunc
	done           chan struct{}
	code           int
}

// startIn starts a command, filling in what env leaves out.
func (sh shell) startIn(env Env, args ...string) *job {
	j := &job{t: sh.T, args: args, done: make(chan struct{})}
	if env.Stdin == nil {
		env.Stdin = strings.NewReader("")
	}
	if env.Stdout == nil {
		env.Stdout = &j.stdout
	}
	if env.Getenv == nil {
		env.Getenv = func(name string) string { return map[string]string{"FERRY_URL": sh.url}[name] }
	}
	if env.Stderr == nil {
		env.Stderr = &j.stderr
	}
	var ctx context.Context
	ctx, j.interrupt = context.WithCancel(sh.Context())
	go func() {
		defer close(j.done)
		j.code = Run(ctx, args, env)
	}()
	sh.Cleanup(func() { <-j.done })
	return j
}

func (sh shell) start(args ...string) *job { return sh.startIn(Env{}, args...) }

func (sh shell) feed(stdin string, args ...string) *job {
	return sh.startIn(Env{Stdin: strings.NewReader(stdin)}, args...)
}

// ok runs a command that must succeed, and returns its output.
func (sh shell) ok(args ...string) string {
	sh.Helper()
	return sh.start(args...).exits(ExitOK).stdout.String()
}

// subscribe starts a subscribe command and waits until it is receiving.
func (sh shell) subscribe(args ...string) *job {
	sh.Helper()
	return sh.start(append([]string{"subscribe"}, args...)...).says("subscribed to")
}

func (j *job) exits(code int) *job {
	j.t.Helper()
	select {
	case <-j.done:
	case <-time.After(patience):
		j.t.Fatalf("ferry %.80q is still running; it said:\n%s", j.args, &j.stderr)
	}
	if j.code != code {
		j.t.Fatalf("ferry %.80q exited with %d, want %d; it said:\n%s", j.args, j.code, code, &j.stderr)
	}
	return j
}

func (j *job) stop() *job {
	j.interrupt()
	return j
}

func (j *job) await(s *stream, texts ...string) *job {
	j.t.Helper()
	for _, text := range texts {
		eventually(j.t, func() bool {
			select {
			case <-j.done:
				return true
			default:
				return strings.Contains(s.String(), text)
			}
		})
		if !strings.Contains(s.String(), text) {
			j.t.Fatalf("ferry %.80q: want %q in:\n%s\nstandard error:\n%s", j.args, text, s, &j.stderr)
		}
	}
	return j
}

// says waits for texts on standard error.
func (j *job) says(texts ...string) *job {
	j.t.Helper()
	return j.await(&j.stderr, texts...)
}

// prints checks all of a finished command's standard output.
func (j *job) prints(want string) *job {
	j.t.Helper()
	if got := j.stdout.String(); got != want {
		j.t.Fatalf("ferry %.80q printed %.300q, want %.300q", j.args, got, want)
	}
	return j
}

func eventually(t *testing.T, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting")
		}
	}
}

func (sh shell) connect() messaging.Connection {
	return brokertest.Open(sh, transport.Config{URL: sh.url})
}

// handle runs h on a queue until stop.
func (sh shell) handle(queue string, h messaging.Handler) (stop func()) {
	sh.Helper()
	consumer := must(sh.connect().Consumer(sh.Context(), messaging.ConsumerConfig{}))
	must(consumer.Subscribe(sh.Context(), messaging.SubscriptionConfig{Queue: queue}, h))
	return func() {
		if err := consumer.Close(sh.Context()); err != nil {
			sh.Error(err)
		}
	}
}

// holds waits for a queue's counts, which RabbitMQ settles a moment late.
func (sh shell) holds(queue string, want messaging.QueueInfo) {
	sh.Helper()
	admin := sh.connect().Admin()
	var got messaging.QueueInfo
	defer func() {
		if got != want {
			sh.Errorf("queue %q has %+v, want %+v", queue, got, want)
		}
	}()
	eventually(sh.T, func() bool {
		got = must(admin.Inspect(sh.Context(), queue))
		return got == want
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// record has the fields of the commands' JSON that tests look at.
type record struct {
	ID, Queue, Topic, From, Key, Body, Reason, Token string
	Attempt, Attempts, Messages                      int
	Headers                                          map[string]string
	ContentType                                      string            `json:"content_type"`
	RoutingKey                                       string            `json:"routing_key"`
	BinaryBody                                       []byte            `json:"body_base64"`
	BinaryKey                                        []byte            `json:"key_base64"`
	BinaryHeaders                                    map[string][]byte `json:"headers_base64"`
}

func records(t testing.TB, output string) (all []record) {
	t.Helper()
	for line := range strings.Lines(output) {
		var r record
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			t.Fatalf("%v in %q", err, line)
		}
		all = append(all, r)
	}
	return all
}

// keyboard returns a standard input that stays open, and a way to type on it.
func keyboard(t *testing.T) (stdin io.Reader, typed *io.PipeWriter) {
	reader, writer := io.Pipe()
	t.Cleanup(func() { writer.Close() })
	return reader, writer
}
