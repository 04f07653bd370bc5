package ext

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A pipeEnd is a Socket with no buffer, on which time can be faked.
type pipeEnd struct {
	in, out chan []byte
	closed  chan struct{}
	close   func()
}

func pipe() (a, b *pipeEnd) {
	x, y, closed := make(chan []byte), make(chan []byte), make(chan struct{})
	closeBoth := sync.OnceFunc(func() { close(closed) })
	return &pipeEnd{x, y, closed, closeBoth}, &pipeEnd{y, x, closed, closeBoth}
}

func (p *pipeEnd) Reader(context.Context) (websocket.MessageType, io.Reader, error) {
	select {
	case m := <-p.in:
		return websocket.MessageBinary, bytes.NewReader(m), nil
	case <-p.closed:
		return 0, nil, net.ErrClosed
	}
}

func (p *pipeEnd) Write(_ context.Context, _ websocket.MessageType, m []byte) error {
	select {
	case p.out <- slices.Clone(m):
		return nil
	case <-p.closed:
		return net.ErrClosed
	}
}

func (p *pipeEnd) SetReadLimit(int64) {}
func (p *pipeEnd) CloseNow() error    { p.close(); return nil }

func start(t *testing.T, s Socket, opts Options) *Conn {
	c := NewConn(s, 0)
	if opts.Heartbeat = time.Second; opts.Handle == nil {
		opts.Handle = Frame.Unexpected
	}
	c.Start(opts)
	t.Cleanup(func() { c.Drop(net.ErrClosed); c.Wait() })
	return c
}

func TestIdleConnectionLives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		a, b := start(t, x, Options{Backlog: 1}), start(t, y, Options{})
		time.Sleep(time.Hour)
		if a.Err() != nil || b.Err() != nil {
			t.Errorf("the ends have failed with %v and %v", a.Err(), b.Err())
		}
	})
}

func TestSilenceIsNoticedWithinThreeHeartbeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		c := start(t, x, Options{})
		time.Sleep(time.Second + time.Millisecond)
		y.out <- Append(nil, TypePing, 0, nil)
		heard := time.Now()
		<-c.Done()
		if took := time.Since(heard); !errors.Is(c.Err(), ErrSilent) || took < 2500*time.Millisecond || took > 3*time.Second {
			t.Errorf("it ended after %v with %v", took, c.Err())
		}
	})
}

func TestSlowHandlerIsNotSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		a := start(t, x, Options{Handle: func(Frame) error { time.Sleep(time.Minute); return nil }})
		b := start(t, y, Options{})
		b.Send(TypeFlush, 1, nil)
		time.Sleep(2 * time.Minute)
		if a.Err() != nil {
			t.Error(a.Err())
		}
	})
}

func TestPeerThatTalksButNeverReadsIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		c := start(t, x, Options{Backlog: 1})
		for y.Write(t.Context(), websocket.MessageBinary, Append(nil, TypePing, 0, nil)) == nil {
			time.Sleep(100 * time.Millisecond)
		}
		if !errors.Is(c.Err(), ErrStalled) {
			t.Error(c.Err())
		}
	})
}

func TestFramesSpanMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		want := []Text{"a", Text(strings.Repeat("b", 3*MaxMessageSize)), "", "c"}
		var got []Text
		x, y := pipe()
		start(t, x, Options{Handle: func(f Frame) error {
			got = append(got, "")
			return f.Decode(&got[len(got)-1])
		}})
		sender := start(t, y, Options{})
		for _, text := range want {
			sender.Send(TypeResult, 1, &text)
		}
		if synctest.Wait(); !slices.Equal(got, want) {
			t.Errorf("got %.5q", got)
		}
	})
}

func TestAcknowledgementsShareFramesAndKeepTheirPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		c := start(t, x, Options{})
		c.Send(TypePing, 0, nil)
		synctest.Wait() // the writer is busy with that
		for tag := range uint64(3) {
			c.Settle(7, driver.Settlement{Tag: 1 + tag})
		}
		c.Settle(8, driver.Settlement{Tag: 4})
		c.Settle(8, driver.Settlement{Tag: 6})
		c.Send(TypeFlush, 1, nil)
		c.Settle(8, driver.Settlement{Tag: 7})
		<-y.in
		want := slices.Concat(
			appendSettle(nil, 7, &Settle{Settlement: driver.Settlement{Tag: 1}, Count: 3}), appendSettle(nil, 8, &Settle{Settlement: driver.Settlement{Tag: 4}, Count: 1}),
			appendSettle(nil, 8, &Settle{Settlement: driver.Settlement{Tag: 6}, Count: 1}), Append(nil, TypeFlush, 1, nil), appendSettle(nil, 8, &Settle{Settlement: driver.Settlement{Tag: 7}, Count: 1}))
		if got := <-y.in; !bytes.Equal(got, want) {
			t.Errorf("got %x, want %x", got, want)
		}
	})
}

func TestCloseGivesItsReasonAndDoesNotWaitForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		a, b := start(t, x, Options{}), start(t, y, Options{})
		a.Close(messaging.ErrUnauthorized)
		if <-b.Done(); !errors.Is(b.Err(), messaging.ErrUnauthorized) {
			t.Errorf("the peer got %v", b.Err())
		}

		x, _ = pipe()
		ignored, began := start(t, x, Options{}), time.Now()
		ignored.Close(messaging.ErrClosed)
		if ignored.Wait(); time.Since(began) != closingTime {
			t.Errorf("it ended after %v", time.Since(began))
		}
	})
}

func TestOnlyUnansweredPublishesShareFrames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe()
		c := start(t, x, Options{})
		c.Send(TypePing, 0, nil)
		synctest.Wait() // the writer is busy with that
		one, window := &driver.Batch{Messages: []driver.Outbound{{Message: messaging.Message{Topic: "t"}}}}, 0
		for _, id := range slices.Concat([]uint64{0, 0, 1, 2}, make([]uint64, MaxRecords+1)) {
			_, size := c.Publish(id, one, 0, 0)
			window += size
		}
		c.Settle(7, driver.Settlement{Tag: 1})
		_, size := c.Publish(0, one, 0, 0)
		window += size

		<-y.in
		var got [][2]int // the ID and the records of each Publish
		for rest := <-y.in; len(rest) > 0; {
			f, err := Split(rest, MaxFrameSize)
			if rest = rest[f.Size:]; f.Type == TypePublish {
				got, window = append(got, [2]int{int(f.ID)}), window-f.Size
				_, err = f.Records(func([]byte) { got[len(got)-1][1]++ })
			}
			if err != nil || f.Size == 0 {
				t.Fatalf("got %+v, %v", f, err)
			}
		}
		if want := [][2]int{{0, 2}, {1, 1}, {2, 1}, {0, MaxRecords}, {0, 1}, {0, 1}}; !slices.Equal(got, want) || window != 0 {
			t.Errorf("got %v, want %v; the window is out by %d", got, want, window)
		}
	})
}
