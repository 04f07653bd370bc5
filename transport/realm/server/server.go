// Package server is the realm broker: one node that serves Ferry's realm://
// driver and tyo-mq's Socket.IO clients on one port, from one store.
//
// Run it on a listener with Serve, or mount it as an http.Handler. Either way,
// Shutdown drains it and closes its store. docs/realm-server.md is its manual.
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/store"
	"github.com/ferrymq/ferry/messaging"
)

// A Server is a realm broker. Its methods are safe for concurrent use.
type Server struct {
	cfg      Config
	limits   Limits
	log      *zap.Logger
	gate     gate
	store    *store.Store // nil in memory
	auth     *authority
	requests requests
	metrics  *metrics
	routes   *http.ServeMux
	http     *http.Server
	started  time.Time

	realmsMu sync.Mutex
	realms   map[string]*realm
	overhear router // of realm "*", whose subscribers hear every realm

	mu       sync.Mutex
	peers    map[*peer]struct{}
	polling  map[string]*client // by Engine.IO session id
	draining chan struct{}      // closed by Shutdown
	running  sync.WaitGroup     // all that uses the realms; added to under mu

	stopOnce sync.Once
	stopErr  error
}

// New opens the store and restores what it holds. The caller must call
// Shutdown. A bad cfg is a messaging.ErrInvalid.
func New(cfg Config) (*Server, error) {
	if err := cfg.validate(); err != nil {
		return nil, fmt.Errorf("%w server configuration: %w", messaging.ErrInvalid, err)
	}
	cfg = cfg.withDefaults()
	s := &Server{
		cfg: cfg, limits: cfg.Limits, log: cfg.Logger, started: time.Now(),
		realms: make(map[string]*realm), peers: make(map[*peer]struct{}), polling: make(map[string]*client),
		draining: make(chan struct{}),
	}
	s.gate, _ = newGate(cfg) // validate has checked it
	s.metrics = newMetrics(s)
	s.routes = s.newRoutes()
	errorLog, _ := zap.NewStdLogAt(s.log, zap.InfoLevel) // fails only on an unknown level
	s.http = &http.Server{
		Handler: s, ErrorLog: errorLog,
		// WebSockets and polling sessions lift these timeouts: they have a heartbeat.
		ReadTimeout: s.limits.AuthTimeout, WriteTimeout: time.Minute, IdleTimeout: time.Minute, MaxHeaderBytes: 32 << 10,
	}
	if err := s.restore(); err != nil {
		return nil, errors.Join(err, s.closeRealms())
	}
	if !cfg.Auth.Enabled && cfg.Auth.restricts() {
		s.log.Warn("authentication is not enabled, so its tokens and keys keep nobody out")
	}
	s.running.Go(s.sweep)
	return s, nil
}

func (s *Server) restore() (err error) {
	var names []string
	var saved changes
	save := func(changes) error { return nil }
	if !s.cfg.InMemory {
		if s.store, err = (store.Options{MaxSize: s.limits.MaxStoreBytes}).Open(s.cfg.DataDir); err != nil {
			return err
		}
		if names, err = s.store.Realms(); err != nil {
			return err
		}
		if saved, err = s.store.List(""); err != nil {
			return err
		}
		save = s.store.Put
	}
	if s.auth, err = newAuthority(s.cfg.Auth, saved, save, s.log); err != nil {
		return err
	}
	for _, name := range names {
		if s.realms[name], err = s.newRealm(name); err != nil {
			delete(s.realms, name)
			return err
		}
	}
	return nil
}

// Serve accepts connections on l until Shutdown, and then returns nil. It
// closes l. Without authentication it refuses, with ErrExposed, a listener
// that other machines can reach.
func (s *Server) Serve(l net.Listener) error {
	if err := s.cfg.checkAddress(l.Addr()); err != nil {
		return errors.Join(err, l.Close())
	}
	if s.cfg.TLS != nil {
		config := s.cfg.TLS.Clone()
		config.NextProtos = []string{"http/1.1"} // WebSockets need it
		l = tls.NewListener(l, config)
	}
	s.log.Info("serving", zap.Stringer("address", l.Addr()), zap.Bool("tls", s.cfg.TLS != nil), zap.Bool("auth", s.cfg.Auth.Enabled))
	if err := s.http.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// ServeHTTP serves /socket.io/, /health and the API. To mount the server
// beneath a path, wrap it in http.StripPrefix.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.screen(w, r) {
		s.routes.ServeHTTP(w, r)
	}
}

// Shutdown refuses new connections, gives clients Config.DrainTimeout to
// acknowledge what they hold, and closes the listeners and the store. If ctx
// ends first it drops the clients, still closes the store, and returns ctx's
// error. What is unacknowledged is delivered again. It may be repeated.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	if !s.isDraining() {
		close(s.draining)
	}
	s.mu.Unlock()
	peers := s.livePeers()
	stopWatching := context.AfterFunc(ctx, func() {
		for _, p := range peers {
			p.abort()
		}
	})
	s.stopOnce.Do(func() {
		s.log.Info("draining", zap.Int("connections", len(peers)))
		for _, p := range peers {
			p.end(errShuttingDown)
		}
		s.running.Wait()
		s.stopErr = errors.Join(s.http.Close(), s.closeRealms())
		s.log.Info("stopped", zap.Error(s.stopErr))
	})
	if !stopWatching() && len(peers) > 0 {
		return errors.Join(ctx.Err(), s.stopErr)
	}
	return s.stopErr
}

func (s *Server) isDraining() bool {
	select {
	case <-s.draining:
		return true
	default:
		return false
	}
}

// use runs f with the realms held open, unless the server is shutting down.
func (s *Server) use(f func()) bool {
	s.mu.Lock()
	open := !s.isDraining()
	if open {
		s.running.Add(1)
		defer s.running.Done()
	}
	s.mu.Unlock()
	if open {
		f()
	}
	return open
}

func (s *Server) addPeer(p *peer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isDraining() {
		return errShuttingDown
	}
	if len(s.peers) >= s.limits.MaxConnections {
		s.refused(reasonConnections)
		return fmt.Errorf("the server has its limit of %d connections (max_connections)", s.limits.MaxConnections)
	}
	s.peers[p] = struct{}{}
	s.running.Add(1)
	s.metrics.connections.Inc()
	return nil
}

func (s *Server) removePeer(p *peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.peers, p)
	s.running.Done()
}

func (s *Server) livePeers() []*peer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.peers))
}

func (s *Server) connectionCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.peers)
}

// sweep forgets, until Shutdown, what clients have long left behind.
func (s *Server) sweep() {
	ticker := time.NewTicker(time.Minute)
	defer ticker.Stop()
	for {
		select {
		case <-s.draining:
			return
		case now := <-ticker.C:
			for _, r := range s.openRealms() {
				r.registry.sweep(now)
			}
		}
	}
}
