package server

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
)

// A realm is an isolated broker, with what tyo-mq's clients need on top of it.
type realm struct {
	name     string
	broker   *broker.Broker
	session  *broker.Session // for the server's own administration
	registry *registry
	log      *zap.Logger

	produced, delivered, ackTimeouts atomic.Uint64
	blocked                          atomic.Bool
}

func (s *Server) newRealm(name string) (*realm, error) {
	r := &realm{name: name, log: s.log.With(zap.String("realm", name))}
	own := new(router)
	opts := broker.Options{
		MaxQueues: s.limits.MaxRealmSubscriptions,
		Route: func(rec record.Record, add func(string)) bool {
			s.overhear.route(rec, nil)
			return own.route(rec, add)
		},
	}
	if name == everyRealm {
		own, opts.Route = &s.overhear, s.overhear.route
	}
	if s.store != nil {
		opts.Store = s.store.Realm(name)
	}
	var err error
	if r.broker, err = broker.New(opts); err != nil {
		return nil, fmt.Errorf("restore realm %q: %w", name, err)
	}
	r.session = r.broker.Connect("", r)
	if r.registry, err = newRegistry(r, own, s.limits.MaxRealmSubscriptions); err != nil {
		return nil, errors.Join(fmt.Errorf("restore realm %q: %w", name, err), r.broker.Close())
	}
	return r, nil
}

// Blocked implements driver.LinkListener.
func (r *realm) Blocked(reason string) {
	if was := r.blocked.Swap(reason != ""); reason != "" {
		r.log.Error("publishes are refused", zap.String("reason", reason))
	} else if was {
		r.log.Info("publishes are accepted again")
	}
}

// Warn implements driver.LinkListener.
func (r *realm) Warn(err error) { r.log.Warn("trouble in the realm", zap.Error(err)) }

// openRealm returns a realm, starting it if this is its first use.
func (s *Server) openRealm(name string) (*realm, error) {
	s.realmsMu.Lock()
	defer s.realmsMu.Unlock()
	if r := s.realms[name]; r != nil {
		return r, nil
	}
	if len(s.realms) >= s.limits.MaxRealms {
		s.refused(reasonRealms)
		return nil, fmt.Errorf("the server has its limit of %d realms (max_realms)", s.limits.MaxRealms)
	}
	r, err := s.newRealm(name)
	if err == nil {
		s.realms[name] = r
	}
	return r, err
}

// findRealm returns nil for a realm that has not been used.
func (s *Server) findRealm(name string) *realm {
	s.realmsMu.Lock()
	defer s.realmsMu.Unlock()
	return s.realms[name]
}

func (s *Server) openRealms() []*realm {
	s.realmsMu.Lock()
	defer s.realmsMu.Unlock()
	return slices.Collect(maps.Values(s.realms))
}

func (s *Server) closeRealms() (err error) {
	for _, r := range s.openRealms() {
		err = errors.Join(err, r.broker.Close())
	}
	if s.store != nil {
		err = errors.Join(err, s.store.Close())
	}
	return err
}
