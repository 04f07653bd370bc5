package server

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// Why a connection ends, besides a refusal.
var (
	errShuttingDown = errors.New("the server is shutting down")
	errLeft         = errors.New("the client left")
)

// farewellTimeout is how long a dismissed connection has to hear why. A
// polling client needs two more requests for that.
const farewellTimeout = 3 * time.Second

// A peer is one connection, of either protocol.
type peer struct {
	server *Server
	id     string // public: tyo-mq's socket id
	log    *zap.Logger

	// ctx ends when the connection should wind up, and its cause says why.
	// life ends when it must stop at once.
	ctx, life context.Context
	cancel    context.CancelCauseFunc
	abort     context.CancelFunc
	dismissed atomic.Bool // it has ended for another reason than a drain

	mu          sync.Mutex // nothing is locked while it is held
	deadline    *time.Timer
	credentials credentials
	grant       *grant
}

// A grant is what an admitted connection may do, and where.
type grant struct {
	realm   *realm
	role    Role
	verdict verdict
}

// may reports whether g has any of the rights.
func (g *grant) may(wanted rights) bool { return g.verdict.rights&wanted != 0 }

// checkName refuses a name that the realm does not allow.
func (g *grant) checkName(name string) error {
	if isAnonymous(name) && !g.verdict.allowAnonymous {
		return refuse(http.StatusForbidden, "Anonymous names are not allowed in realm '%s'. Give the client a name of its own.", g.realm.name)
	}
	return nil
}

func isAnonymous(name string) bool {
	return name == sio.Anonymous || strings.HasPrefix(name, sio.Anonymous+"-")
}

// newPeer counts a connection in, or answers r with the reason why not.
func (s *Server) newPeer(w http.ResponseWriter, r *http.Request) *peer {
	p := &peer{server: s, id: rand.Text()[:20]}
	p.log = s.log.WithLazy(zap.String("socket", p.id), zap.String("remote", r.RemoteAddr))
	p.life, p.abort = context.WithCancel(context.Background())
	p.ctx, p.cancel = context.WithCancelCause(p.life)
	if err := s.addPeer(p); err != nil {
		p.abort()
		w.Header().Set("Retry-After", "1")
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return nil
	}
	p.awaitAdmission(s.limits.AuthTimeout)
	return p
}

// awaitAdmission gives a connection that is not yet admitted d more to be.
func (p *peer) awaitAdmission(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.grant == nil && p.ctx.Err() == nil {
		p.setDeadline(d, func() {
			p.server.refused(reasonAuthTimeout)
			p.end(errAuthTimeout)
		})
	}
}

var errAuthTimeout = refuse(http.StatusUnauthorized, "Not authenticated in time")

func (p *peer) setDeadline(d time.Duration, f func()) {
	p.clearDeadline()
	p.deadline = time.AfterFunc(d, f)
}

func (p *peer) clearDeadline() {
	if p.deadline != nil {
		p.deadline.Stop()
	}
}

// admit lets the connection into the realm that c is good for. Its error is
// fit to tell the client.
func (p *peer) admit(c credentials) (*grant, error) {
	v, err := p.server.auth.policy.Load().judge(c)
	if err != nil {
		p.refuseAdmission(err)
		return nil, err
	}
	r, err := p.server.openRealm(v.Realm)
	if err != nil {
		return nil, err
	}
	g := &grant{realm: r, role: v.Role, verdict: v}
	p.mu.Lock()
	p.credentials, p.grant = c, g
	if p.ctx.Err() == nil {
		if p.clearDeadline(); !v.expires.IsZero() {
			p.setDeadline(time.Until(v.expires), func() { p.end(refuse(http.StatusUnauthorized, "The token has expired")) })
		}
	}
	p.mu.Unlock()
	if err := p.readmit(); err != nil { // the policy may have changed meanwhile
		return nil, err
	}
	p.log.Debug("admitted", zap.String("realm", v.Realm), zap.String("role", string(v.Role)))
	return g, nil
}

func (p *peer) refuseAdmission(err error) {
	p.server.refused(reasonCredentials)
	p.log.Info("credentials refused", zap.Error(err))
}

// readmit ends the connection if its credentials no longer earn its rights.
func (p *peer) readmit() error {
	p.mu.Lock()
	c, g := p.credentials, p.grant
	p.mu.Unlock()
	if g == nil {
		return nil
	}
	v, err := p.server.auth.policy.Load().judge(c)
	if err == nil && v.identity == g.verdict.identity && g.verdict.rights&^v.rights == 0 {
		return nil
	}
	err = refuse(http.StatusUnauthorized, "Access has been revoked")
	p.end(err)
	return err
}

// end asks the connection to wind up, and aborts it if that takes too long. It
// does not block, and may be called with any lock held.
func (p *peer) end(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dismissed.Load() || p.life.Err() != nil {
		return
	}
	if errors.Is(cause, errShuttingDown) {
		p.setDeadline(p.server.cfg.DrainTimeout, p.abort)
	} else {
		p.dismissed.Store(true)
		p.setDeadline(farewellTimeout, p.abort)
	}
	p.cancel(cause)
}

func (p *peer) admitted() *grant {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.grant
}

// close counts the connection out, once its protocol has finished with it.
func (p *peer) close() {
	p.cancel(errLeft)
	p.abort()
	p.mu.Lock()
	p.clearDeadline()
	p.mu.Unlock()
	if g := p.admitted(); g != nil {
		g.realm.registry.leave(p, false)
	}
	cause := context.Cause(p.ctx)
	if errors.Is(cause, messaging.ErrUnauthorized) {
		p.log.Info("connection dismissed", zap.Error(cause))
	} else {
		p.log.Debug("connection closed", zap.Error(cause))
	}
	p.server.removePeer(p)
}
