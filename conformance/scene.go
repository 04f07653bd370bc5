package conformance

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// Short names for what nearly every case spells.
type (
	message   = messaging.Message
	delivery  = messaging.Delivery
	status    = messaging.ConsumerStatus
	subConfig = messaging.SubscriptionConfig
	pubConfig = messaging.PublisherConfig
	identity  = messaging.ConsumerConfig
	topology  = messaging.Topology
)

const (
	defaultPatience = 30 * time.Second
	// brief is a deadline, timeout or TTL that a case means to outlast.
	brief = 100 * time.Millisecond
	// clockSlack is how early a delay may seem to end, given that brokers
	// round to milliseconds and have clocks of their own.
	clockSlack = 10 * time.Millisecond
)

var (
	// soon retries with next to no delay.
	soon = messaging.RetryPolicy{Delay: 10 * time.Millisecond, Backoff: 1}
	// never keeps a retry waiting for longer than any case runs.
	never = messaging.RetryPolicy{Delay: time.Hour}
	// oneTry makes a dead letter of the first failure.
	oneTry = messaging.RetryPolicy{MaxAttempts: 1}

	errBoom = errors.New("boom")
)

// A scene is one run of one case: its names, its connections and its verdict.
// Its methods are for the case's own goroutine.
type scene struct {
	t        testing.TB
	h        Harness
	promise  promise
	patience time.Duration
	id       string // in every name that the case makes up

	// ctx ends when the case does, which frees its handlers and tasks.
	ctx    context.Context
	finish context.CancelFunc
	tasks  sync.WaitGroup

	peers             []*peer
	queues, exchanges map[string]bool // to delete
	steps             []string        // what a random case has done, for its failure to tell
}

func newScene(t testing.TB, h Harness, p promise) *scene {
	t.Helper()
	if h.Dial == nil {
		t.Fatal("conformance: the Harness has no Dial; start from conformance.TCP, or write one")
	}
	h.Config.Logger, h.Config.OnEvent, h.Config.Middleware = nil, func(messaging.Event) {}, nil
	s := &scene{
		t: t, h: h, promise: p,
		patience:  cmp.Or(h.Patience, defaultPatience),
		id:        "cf" + strings.ToLower(rand.Text()[:10]),
		queues:    map[string]bool{},
		exchanges: map[string]bool{},
	}
	s.ctx, s.finish = context.WithTimeout(context.Background(), 5*s.patience)
	return s
}

// name returns a name that no other case uses.
func (s *scene) name(label string) string { return s.id + "-" + label }

// topic returns a topic or pattern under a first level that no other case uses.
func (s *scene) topic(levels string) string { return s.id + "/" + levels }

// queue is name for a queue to delete afterwards. It does not create it.
func (s *scene) queue(label string) string {
	s.queues[s.name(label)] = true
	return s.name(label)
}

// exchange is name for an exchange to delete afterwards. It does not create it.
func (s *scene) exchange(label string) string {
	s.exchanges[s.name(label)] = true
	return s.name(label)
}

func (s *scene) fatalf(format string, args ...any) {
	s.t.Helper()
	verdict := fmt.Sprintf("%v is broken: %s", s.promise, fmt.Sprintf(format, args...))
	s.t.Fatal(strings.Join(append([]string{verdict}, s.steps...), "\n"))
}

// ok fails the case if what gave an error.
func (s *scene) ok(what string, err error) {
	s.t.Helper()
	if err != nil {
		s.fatalf("%s failed: %v", what, err)
	}
}

// fails fails the case unless what gave an error that is want.
func (s *scene) fails(what string, err, want error) {
	s.t.Helper()
	if !errors.Is(err, want) {
		s.fatalf("%s gave the error %v; want %q", what, err, want)
	}
}

// refused is fails for a publish, whose error must also say "not delivered".
func (s *scene) refused(what string, err, want error) {
	s.t.Helper()
	s.fails(what, err, want)
	if errors.Is(err, messaging.ErrUnconfirmed) {
		s.fatalf("%s gave the error %v; want a plain refusal", what, err)
	}
}

func (s *scene) equal(what string, got, want any) {
	s.t.Helper()
	if !reflect.DeepEqual(got, want) {
		s.fatalf("%s: got %.600s; want %.600s", what, fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want))
	}
}

// mentions fails the case unless text holds part, in upper or lower case.
func (s *scene) mentions(what, text, part string) {
	s.t.Helper()
	if !strings.Contains(strings.ToLower(text), strings.ToLower(part)) {
		s.fatalf("%s is %.300q; want it to mention %q", what, text, part)
	}
}

// atLeast checks a lower bound, which no load on the machine can break.
func (s *scene) atLeast(what string, got, want time.Duration) {
	s.t.Helper()
	if got < want-clockSlack {
		s.fatalf("%s: got %v; want at least %v", what, got, want)
	}
}

// eventually waits for get to return want. It is for state that announces no
// change, such as a broker's counts, which may lag.
func (s *scene) eventually(what string, want any, get func() any) {
	s.t.Helper()
	deadline := time.Now().Add(s.patience)
	for pause := time.Millisecond; ; pause = min(2*pause, brief) {
		got := get()
		if reflect.DeepEqual(got, want) {
			return
		}
		if time.Now().After(deadline) {
			s.fatalf("%s: got %+v for %v; want %+v", what, got, s.patience, want)
		}
		time.Sleep(pause)
	}
}

// until waits for done to be closed.
func (s *scene) until(what string, done <-chan struct{}) {
	s.t.Helper()
	select {
	case <-done:
	case <-time.After(s.patience):
		s.fatalf("waited %v for %s", s.patience, what)
	}
}

// briefly returns a context whose deadline is near.
func (s *scene) briefly() context.Context {
	ctx, cancel := context.WithTimeout(s.ctx, brief)
	context.AfterFunc(s.ctx, cancel)
	return ctx
}

// outlast lets a TTL or a delay that has already begun run out.
func outlast(d time.Duration) { time.Sleep(d + 5*clockSlack) }

// A task is a call that runs beside the case.
type task struct {
	s    *scene
	what string
	done chan struct{}
	err  error
}

// start runs f, which must return once the case is over, on a new goroutine.
func (s *scene) start(what string, f func() error) *task {
	k := &task{s: s, what: what, done: make(chan struct{})}
	s.tasks.Go(func() {
		defer close(k.done)
		k.err = f()
	})
	return k
}

// startEach is start for n goroutines at once, whose errors are joined.
func (s *scene) startEach(what string, n int, f func(i int) error) *task {
	return s.start(what, func() error {
		errs := make([]error, n)
		var all sync.WaitGroup
		for i := range n {
			all.Go(func() { errs[i] = f(i) })
		}
		all.Wait()
		return errors.Join(errs...)
	})
}

func (k *task) result() error {
	k.s.t.Helper()
	k.s.until(k.what+" to return", k.done)
	return k.err
}

func (k *task) succeeds() {
	k.s.t.Helper()
	k.s.ok(k.what, k.result())
}

func (k *task) fails(want error) {
	k.s.t.Helper()
	k.s.fails(k.what, k.result(), want)
}

func (k *task) stillWaits() {
	k.s.t.Helper()
	select {
	case <-k.done:
		k.s.fatalf("%s returned %v; want it to wait", k.what, k.err)
	default:
	}
}

// A gate holds up handlers until it opens or the case ends.
type gate struct {
	ctx  context.Context
	open context.CancelFunc
}

func (s *scene) gate() gate {
	ctx, open := context.WithCancel(s.ctx)
	return gate{ctx, open}
}

func (g gate) wait() { <-g.ctx.Done() }

// ack is a Handler that acknowledges once g is open.
func (g gate) ack(context.Context, *delivery) (status, error) {
	g.wait()
	return messaging.Ack, nil
}

// numbered returns the bodies prefix0, prefix1 and so on.
func numbered(prefix string, n int) []string {
	bodies := make([]string, n)
	for i := range bodies {
		bodies[i] = prefix + strconv.Itoa(i)
	}
	return bodies
}

// copies returns a copy of m for each body.
func copies(m message, bodies ...string) []message {
	msgs := make([]message, len(bodies))
	for i, body := range bodies {
		msgs[i] = m
		msgs[i].Body = []byte(body)
	}
	return msgs
}

func onQueue(queue, body string) message { return message{Queue: queue, Body: []byte(body)} }
func onTopic(topic, body string) message { return message{Topic: topic, Body: []byte(body)} }

func onExchange(exchange, key, body string) message {
	return message{Exchange: exchange, RoutingKey: key, Body: []byte(body)}
}

// errOf drops a call's result.
func errOf[T any](_ T, err error) error { return err }
