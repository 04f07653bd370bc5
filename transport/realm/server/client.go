package server

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A client is a peer that speaks tyo-mq's events over Socket.IO.
//
// Locks are taken in this order: client.input, registry.mu, deliveries.mu, the
// broker's, router.mu. The outbox and peer.end may be used under any of them.
type client struct {
	*peer
	sid string // Engine.IO's session id, which is a secret

	out        outbox
	deliveries deliveries
	applicant  *applicant // guarded by the server's requests

	transports         sync.WaitGroup // the HTTP handlers that serve it
	collecting         sync.Mutex     // held by the one that takes from the outbox
	polled, posting    sync.Mutex     // refuse overlapping requests
	upgrading          sync.Mutex
	probed, upgraded   atomic.Bool
	heard, isConnected atomic.Bool
	trusted            atomic.Bool // admitted: the limits before authentication are over
	unadmittedBytes    atomic.Int64

	heartbeatMu sync.Mutex
	heartbeat   *time.Timer
	silence     time.Duration // counted in beats, so a pause of the server's own adds little

	input               sync.Mutex // held while a frame is handled; guards what follows
	finished            bool
	access              *grant
	session             *broker.Session
	triedLogin          bool
	partial             *event // waiting for its attachments
	chunks              sio.Joiner
	producers           map[string]*holder
	consumers           map[string]*holder
	storing             sync.WaitGroup // publishes not yet on disk
	onStored            func(error)
	subscribed, settled bool // since the last barrier

	subscriptions int // guarded by the registry
}

func newClient(p *peer, upgrades []string) *client {
	c := &client{peer: p, sid: rand.Text()}
	c.out.wake = make(chan struct{}, 1)
	c.out.items.Listener = &c.out
	c.deliveries.client = c
	c.chunks.MaxBytes = p.server.maxFrameSize()
	c.onStored = c.stored
	cfg := &p.server.cfg
	c.send(append([]byte{sio.Open}, encode(sio.Handshake{
		SID: c.sid, Upgrades: append([]string{}, upgrades...), MaxPayload: int64(p.server.maxFrameSize()),
		PingInterval: cfg.PingInterval.Milliseconds(), PingTimeout: cfg.PingTimeout.Milliseconds(),
	})...))
	return c
}

// start begins the heartbeat, and arranges for finish to run when c ends.
func (c *client) start() {
	c.heartbeatMu.Lock()
	defer c.heartbeatMu.Unlock()
	c.heartbeat = time.AfterFunc(c.server.cfg.PingInterval, c.beat)
	context.AfterFunc(c.ctx, c.finish)
}

var errSilent = errors.New("the client stopped answering pings")

// beat pings the client, and drops it if it has been silent for too long. Time
// that the server spends on a frame of the client's is not silence.
func (c *client) beat() {
	c.heartbeatMu.Lock()
	defer c.heartbeatMu.Unlock()
	cfg, idle := &c.server.cfg, c.input.TryLock()
	if idle {
		c.input.Unlock()
	}
	if c.silence += cfg.PingInterval; c.heard.Swap(false) || !idle {
		c.silence = 0
	}
	switch {
	case c.life.Err() != nil:
	case c.silence >= cfg.PingInterval+cfg.PingTimeout:
		c.end(errSilent)
		c.abort()
	default:
		c.out.pingDue.Store(true)
		c.out.Ready()
		c.heartbeat.Reset(cfg.PingInterval)
	}
}

// isGuarded reports whether the limits before authentication apply.
func (c *client) isGuarded() bool {
	if c.trusted.Load() {
		return false
	}
	p := c.server.auth.policy.Load()
	if !p.enabled {
		return false
	}
	_, err := p.judge(credentials{Role: string(RoleProducer)}) // then its first event may be a message
	return err != nil
}

// fail tells the client of a fault that the connection cannot survive, and ends it.
func (c *client) fail(why reason, err error) {
	code := http.StatusBadRequest
	if why == reasonSize {
		code = http.StatusRequestEntityTooLarge
	}
	c.reject(why, code, err.Error())
	c.end(err)
}

// reject tells the client that an event was dropped.
func (c *client) reject(why reason, code int, message string) {
	c.server.refused(why)
	c.log.Debug("event refused", zap.String("reason", message))
	c.emit("ERROR", object{"message": message, "code": code})
}

// errExpelled ends a client that should not connect again by itself.
var errExpelled = errors.New("the client was told to leave")

// finish winds the client up. It runs once, when its context ends.
func (c *client) finish() {
	cause := context.Cause(c.ctx)
	draining, refused := errors.Is(cause, errShuttingDown), errors.Is(cause, messaging.ErrUnauthorized)
	if draining && c.trusted.Load() {
		c.deliveries.drain()
	}
	c.input.Lock()
	c.finished = true
	c.input.Unlock()
	if c.access != nil {
		lost := !draining && !refused && !errors.Is(cause, errLeft) && !errors.Is(cause, errExpelled)
		c.access.realm.registry.leave(c.peer, lost)
		c.session.Close()
		c.storing.Wait()
	}
	if c.applicant != nil {
		c.server.requests.forget(c.applicant)
	}

	if refused && c.isConnected.Load() {
		c.emit("AUTH_FAIL", object{"code": statusOf(cause), "message": cause.Error()})
	}
	if refused && c.access != nil || errors.Is(cause, errExpelled) {
		c.send([]byte{sio.Message, byte(sio.Disconnect)})
	}
	c.sendClose()
	<-c.life.Done() // the transport aborts it once that is sent
	c.stopPolling()
	c.transports.Wait()
	c.heartbeatMu.Lock()
	c.heartbeat.Stop()
	c.heartbeatMu.Unlock()
	c.close()
}
