//go:build interop

package rabbitmq

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/amqp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig is a Ferry connection to an empty vhost.
type rig struct {
	messaging.Connection
	t   *testing.T
	ctx context.Context // bounds the whole test
	url string
}

func newRig(t *testing.T) rig {
	t.Helper()
	t.Parallel()
	url := rabbittest.Shared(t).Vhost(t).URL()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), time.Minute)
	t.Cleanup(cancel)
	conn, err := transport.Open(ctx, url)
	check(t, err)
	t.Cleanup(func() { check(t, conn.Close(ctx)) })
	return rig{conn, t, ctx, url}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r rig) subscribe(cfg messaging.SubscriptionConfig, h messaging.Handler) {
	r.t.Helper()
	consumer, err := r.Consumer(r.ctx, messaging.ConsumerConfig{})
	check(r.t, err)
	_, err = consumer.Subscribe(r.ctx, cfg, h)
	check(r.t, err)
}

func receive[T any](r rig, c <-chan T) T {
	r.t.Helper()
	select {
	case v := <-c:
		return v
	case <-r.ctx.Done():
		r.t.Fatal("a message did not come")
		panic("unreachable")
	}
}

// peer is a running Node.js program.
type peer struct {
	t       *testing.T
	cmd     *exec.Cmd
	stdin   io.Closer
	reports *json.Decoder
}

// start runs script in a role. The test's end kills it.
func (r rig) start(script, role string, args ...string) peer {
	r.t.Helper()
	ctx, kill := context.WithCancel(r.ctx)
	cmd := exec.CommandContext(ctx, "node", append([]string{script, role, r.url}, args...)...)
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	check(r.t, err)
	stdout, err := cmd.StdoutPipe()
	check(r.t, err)
	check(r.t, cmd.Start())
	r.t.Cleanup(func() {
		kill()
		_ = cmd.Wait()
	})
	return peer{r.t, cmd, stdin, json.NewDecoder(stdout)}
}

// expect requires the peer's next report to be want.
func (p peer) expect(want string) {
	p.t.Helper()
	var got string
	if err := p.reports.Decode(&got); err != nil || got != want {
		p.t.Fatalf("the peer reported %q (%v), want %q", got, err, want)
	}
}

// finish dismisses the peer, and requires it to exit cleanly.
func (p peer) finish() {
	p.t.Helper()
	check(p.t, p.stdin.Close())
	check(p.t, p.cmd.Wait())
}
