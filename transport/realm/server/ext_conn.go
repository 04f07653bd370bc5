package server

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

const (
	extDefaultHeartbeat = 10 * time.Second
	extMaxHeartbeat     = 10 * time.Minute
	extMinConnector     = 16 // bytes; a shorter one could be guessed
	// extWindow is the publish window. It keeps a client's acknowledgements
	// from queuing behind a flood of its own publishes.
	extWindow = 1 << 20
	// Past any of these, a client's next request waits unread.
	extBacklog       = 1 << 20 // bytes of answers that it has not read
	extMaxUnanswered = 1 << 17 // requests and records
	extMaxScans      = 4       // of dead letters
)

// An extClient is a client of the extension. It carries out the client's
// frames on a session of the realm's broker.
type extClient struct {
	server  *Server
	peer    *peer
	grant   *grant
	conn    *ext.Conn
	session *broker.Session

	unanswered *semaphore.Weighted
	scans      errgroup.Group
	feeds      extFeeds
	intake     extIntake
	unsettled  atomic.Int64 // deliveries sent
	warnedAt   atomic.Int64 // in Unix seconds

	// The reader's own.
	handles     map[uint64]extHandle
	names       map[ext.Name]struct{}
	untaken     int // bytes of Publish frames since the last Taken
	records     []record.Record
	settlements []driver.Settlement
}

// extSocket lets an ext.Conn drop a socket without waiting for the peer.
type extSocket struct{ *socket }

func (s extSocket) CloseNow() error {
	s.abort()
	return nil
}

// serveExtension runs a connection that has chosen the extension, until it ends.
func (s *Server) serveExtension(p *peer, ws *socket) {
	c := &extClient{
		server: s, peer: p, conn: ext.NewConn(extSocket{ws}, s.limits.MaxBytesBeforeAuth),
		unanswered: semaphore.NewWeighted(extMaxUnanswered),
		handles:    make(map[uint64]extHandle), names: make(map[ext.Name]struct{}),
	}
	c.feeds.wake = c.conn.Wake
	c.scans.SetLimit(extMaxScans)
	hello, err := c.handshake()
	if err != nil {
		_ = c.conn.WriteNow(ext.TypeClosing, ext.NewError(err)) // the client may have gone
		c.conn.Drop(err)
		c.logEnd("")
		return
	}
	// The connector alone stands for the client, whose token may have been renewed.
	c.session = c.grant.realm.broker.Connect(hello.Connector, c)
	c.conn.Start(ext.Options{
		Heartbeat: hello.Heartbeat, Handle: c.handle, Fill: c.feeds.fill,
		Backlog: min(extBacklog, s.limits.MaxOutputBytes),
	})

	reason := c.awaitEnd()
	if c.unanswered.Acquire(c.conn.Context(), extMaxUnanswered) == nil {
		c.conn.Close(reason)
		c.unanswered.Release(extMaxUnanswered)
	}
	c.conn.Wait()
	_ = c.scans.Wait() // they report to the client
	c.logEnd(hello.Name)
}

// handshake admits the client, and returns its Hello with the agreed heartbeat.
func (c *extClient) handshake() (hello ext.Hello, err error) {
	if err := c.conn.WriteNow(ext.TypeGreeting, nil); err != nil {
		return hello, err
	}
	if err := c.conn.Expect(ext.TypeHello, &hello); err != nil {
		return hello, err
	}
	if size := len(hello.Connector); size > 0 && size < extMinConnector || max(size, len(hello.Name)) > messaging.MaxNameSize {
		return hello, validate.Errorf("a connection's name may have %d bytes, and its connector from %d to as many", messaging.MaxNameSize, extMinConnector)
	}
	if c.grant, err = c.peer.admit(credentials{Token: hello.Token, Realm: hello.Realm, Role: hello.Role, Key: hello.Key}); err != nil {
		return hello, err
	}
	hello.Heartbeat = min(max(cmp.Or(hello.Heartbeat, extDefaultHeartbeat), ext.MinHeartbeat), extMaxHeartbeat)
	return hello, c.conn.WriteNow(ext.TypeWelcome, &ext.Welcome{
		Realm: c.grant.realm.name, Role: string(c.grant.role), Heartbeat: hello.Heartbeat,
		Window: extWindow, MaxBodySize: c.server.limits.MaxMessageSize, MayPublish: c.grant.may(mayProduce),
	})
}

// awaitEnd ends the session when its time has come, and says why. Only the loss
// of the client counts against the messages that it held.
func (c *extClient) awaitEnd() error {
	select {
	case <-c.session.Done():
		return c.session.Err()
	case <-c.conn.Done():
	case <-c.peer.ctx.Done():
	}
	reason := context.Cause(c.peer.ctx)
	if reason == nil {
		c.session.Drop(c.conn.Err())
		return c.conn.Err()
	}
	if errors.Is(reason, errShuttingDown) {
		c.drain()
	}
	c.session.Close()
	return reason
}

// dismissed reports whether the client's frames no longer count.
func (c *extClient) dismissed() bool {
	return c.session.Err() != nil || c.peer.dismissed.Load()
}

func (c *extClient) logEnd(name string) {
	err, level := c.conn.Err(), zap.InfoLevel
	switch {
	case errors.Is(err, ext.ErrProtocol):
		c.server.refused(reasonMalformed)
	case errors.Is(err, ext.ErrStalled):
		c.server.refused(reasonSlow)
	case !errors.Is(err, ext.ErrSilent):
		level = zap.DebugLevel
	}
	c.peer.log.Log(level, "extension client disconnected", zap.String("name", ext.Printable(name)), zap.Error(err))
}

// Blocked implements driver.LinkListener.
func (c *extClient) Blocked(reason string) { c.conn.Send(ext.TypeBlocked, 0, new(ext.Text(reason))) }

// Warn implements driver.LinkListener. A client hears one warning a second.
func (c *extClient) Warn(err error) {
	if now := time.Now().Unix(); c.warnedAt.Swap(now) != now {
		c.conn.Send(ext.TypeWarning, 0, ext.NewError(err))
	}
}
