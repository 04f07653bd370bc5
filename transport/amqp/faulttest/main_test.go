package faulttest

import (
	"context"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime/pprof"
	"strconv"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/internal/rabbittest"
	_ "github.com/ferrymq/ferry/transport/amqp"
)

const (
	// patience bounds a wait for something that must happen.
	patience = 90 * time.Second
	// slack is how far past its deadline a call may return on a loaded machine.
	slack = 3 * time.Second
)

func TestMain(m *testing.M) {
	if url := os.Getenv(workerEnv); url != "" {
		runWorker(url)
		return
	}
	// These tests mostly wait, so more of them than there are cores can run.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// within returns a context that ends after d.
func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// eventually polls until f returns nil, and fails with its last complaint.
func eventually(t *testing.T, f func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := f()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", patience, err)
		}
		time.Sleep(pause)
	}
}

func receive[T any](t *testing.T, what string, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatalf("waited %v for %s", patience, what)
		panic("unreachable")
	}
}

// onTime runs call with a deadline d away, and fails the test if it overstays.
func onTime(t *testing.T, what string, d time.Duration, call func(context.Context) error) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), d)
	defer cancel()
	start := time.Now()
	err := call(ctx)
	if took := time.Since(start); took > d+slack {
		t.Errorf("%s had %v and took %v, ending with: %v", what, d, took, err)
	}
	return err
}

// asOperator runs f on a channel that is not Ferry's.
func asOperator(t *testing.T, v rabbittest.Vhost, f func(*amqp091.Channel) error) {
	t.Helper()
	conn, err := amqp091.Dial(v.URL())
	check(t, err)
	defer conn.Close()
	ch, err := conn.Channel()
	check(t, err)
	check(t, f(ch))
}

// adoptGoroutines labels the calling goroutine, and so all that descend from
// it, to tell a test's goroutines from those of the tests beside it.
func adoptGoroutines(t *testing.T) {
	pprof.SetGoroutineLabels(pprof.WithLabels(t.Context(), pprof.Labels("test", t.Name())))
}

var stackCount = regexp.MustCompile(`(?m)^(\d+) @`)

// goroutines counts the goroutines that t adopted, and returns their stacks.
func goroutines(t *testing.T) (count int, stacks string) {
	var profile, own strings.Builder
	check(t, pprof.Lookup("goroutine").WriteTo(&profile, 1))
	for stack := range strings.SplitSeq(profile.String(), "\n\n") {
		if strings.Contains(stack, fmt.Sprintf(`"test":%q`, t.Name())) {
			n, err := strconv.Atoi(stackCount.FindStringSubmatch(stack)[1])
			check(t, err)
			count += n
			own.WriteString(stack + "\n\n")
		}
	}
	return count, own.String()
}
