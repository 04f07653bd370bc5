package faultnet_test

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/internal/faultnet"
)

const patience = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig is a proxy in front of a listener whose connections the test holds.
type rig struct {
	*faultnet.Proxy
	t        *testing.T
	listener net.Listener
}

func newRig(t *testing.T) rig {
	t.Helper()
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return rig{faultnet.Start(t, listener.Addr().String()), t, listener}
}

func (r rig) own(conn net.Conn, err error) net.Conn {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// connect returns both ends of a link that has carried bytes each way.
func (r rig) connect() (client, server net.Conn) {
	r.t.Helper()
	client = r.own(net.Dial("tcp", r.Addr()))
	server = r.own(r.listener.Accept())
	r.write(client, "ping")
	r.expect(server, "ping")
	r.write(server, "pong")
	r.expect(client, "pong")
	return client, server
}

func (r rig) write(conn net.Conn, text string) {
	r.t.Helper()
	if _, err := io.WriteString(conn, text); err != nil {
		r.t.Fatal(err)
	}
}

func read(conn net.Conn, n int, limit time.Duration) (string, error) {
	_ = conn.SetReadDeadline(time.Now().Add(limit))
	buf := make([]byte, n)
	n, err := io.ReadFull(conn, buf)
	return string(buf[:n]), err
}

func (r rig) expect(conn net.Conn, want string) {
	r.t.Helper()
	if got, err := read(conn, len(want), patience); got != want {
		r.t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func (r rig) expectEnd(conn net.Conn) {
	r.t.Helper()
	if got, err := read(conn, 1, patience); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		r.t.Fatalf("read %q, %v; want the connection's end", got, err)
	}
}

func (r rig) expectSilence(conn net.Conn) {
	r.t.Helper()
	if got, err := read(conn, 1, 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
		r.t.Fatalf("read %q, %v; want silence", got, err)
	}
}

func TestCloseCrossesAfterTheLastBytes(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	r.write(client, "bye")
	_ = client.Close()
	r.expect(server, "bye")
	r.expectEnd(server)
}

func TestCutEndsBothSidesAndAdmitsNewLinks(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	r.Cut()
	r.expectEnd(client)
	r.expectEnd(server)
	r.connect()
	if r.Links() != 1 || r.Accepted() != 2 {
		t.Errorf("%d links of %d accepted, want 1 of 2", r.Links(), r.Accepted())
	}
}

func TestDownRefusesUntilRestore(t *testing.T) {
	r := newRig(t)
	client, _ := r.connect()
	r.Down()
	r.expectEnd(client)
	if refused, err := net.Dial("tcp", r.Addr()); err == nil {
		r.expectEnd(r.own(refused, nil))
	}
	r.Restore()
	r.connect()
}

func TestFreezeHoldsBytesAndCloseUntilRestore(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	r.Freeze()
	r.write(server, "held")
	r.expectSilence(client)
	_ = server.Close()
	r.expectSilence(client)
	r.Restore()
	r.expect(client, "held")
	r.expectEnd(client)
}

func TestFreezeOneDirection(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	r.Freeze(faultnet.ToClient)
	r.write(client, "request")
	r.expect(server, "request")
	r.write(server, "reply")
	r.expectSilence(client)
}

func TestHalfOpenTellsOneSideOnly(t *testing.T) {
	for name, side := range map[string]faultnet.Side{"client": faultnet.Client, "server": faultnet.Server} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			survivor, other := r.connect()
			if side == faultnet.Server {
				survivor, other = other, survivor
			}
			r.HalfOpen(side)
			r.expectEnd(other)
			r.write(survivor, "lost")
			r.expectSilence(survivor)
			r.connect()
			r.Cut()
			r.expectEnd(survivor)
		})
	}
}

func TestCutAfterPassesExactlyThatMany(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	cut := r.CutAfter(faultnet.ToServer, 5)
	r.write(client, "abc")
	r.expect(server, "abc")
	r.write(client, "defgh")
	r.expect(server, "de")
	r.expectEnd(server)
	<-cut
	r.expectEnd(client)
	r.connect()
}
