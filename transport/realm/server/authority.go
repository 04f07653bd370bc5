package server

import (
	"crypto/hmac"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// What commands change is stored as settings, under keys with these prefixes.
const (
	approvedKey = "approved/" // + the token's hash: a knownToken
	revokedKey  = "revoked/"  // + the token's hash
	realmKey    = "realm/"    // + field + "/" + realm: an override
	nonceKey    = "nonce/"    // + its hash: when its proof lapses

	addedField = "added" // marks a realm that a command made, and sorts first
)

// proofWindow is how far a proof's timestamp may be from the server's clock.
const proofWindow = 5 * time.Minute

// changes are settings by key. A nil value deletes one.
type changes = map[string][]byte

// An override is a realm's setting as a command left it. It lapses when the
// configuration's own value changes, so the later edit always wins.
type override struct {
	Value    json.RawMessage `json:"value"`
	Replaces string          `json:"replaces"` // the hash of the configured value
}

// An authority holds the policy: the configuration, plus what commands changed.
type authority struct {
	configured Auth
	save       func(changes) error
	log        *zap.Logger
	policy     atomic.Pointer[policy]

	mu     sync.Mutex // orders changes
	nonces map[string]time.Time
}

func newAuthority(cfg Auth, saved changes, save func(changes) error, log *zap.Logger) (*authority, error) {
	a := &authority{configured: cfg, save: save, log: log, nonces: make(map[string]time.Time)}
	a.configured.Realms = maps.Clone(cfg.Realms)
	p := &policy{
		enabled: cfg.Enabled, allowAnonymous: cfg.AllowAnonymous, jwtSecret: cfg.JWTSecret,
		realms: make(map[string]Realm), tokens: make(map[string]knownToken), revoked: make(map[string]bool),
	}
	for _, t := range cfg.Tokens {
		id := t.identity()
		p.tokens[hashOf(t.Token)] = knownToken{identity: id, ClientID: t.ClientID, ClientName: t.ClientName, configured: true}
		if id.isAdmin() {
			p.adminTokens = append(p.adminTokens, t.Token)
		} else {
			p.realms[id.Realm] = Realm{}
		}
	}
	for name, realm := range cfg.Realms {
		p.realms[name] = withField(realm, "", nil) // shares no pointer with the caller
	}
	lapsed, err := a.apply(p, saved)
	if err != nil {
		return nil, err
	}
	if len(lapsed) > 0 {
		if err := save(lapsed); err != nil {
			return nil, err
		}
	}
	a.policy.Store(p)
	return a, nil
}

// apply changes p, which is not yet in use. It returns the deletions of the
// overrides that have lapsed.
func (a *authority) apply(p *policy, settings changes) (lapsed changes, err error) {
	lapsed = make(changes)
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		kind, name, _ := strings.Cut(key, "/")
		switch value := settings[key]; kind + "/" {
		case revokedKey:
			p.revoked[name] = true
		case approvedKey:
			var t knownToken
			if value == nil {
				delete(p.tokens, name)
			} else if err = json.Unmarshal(value, &t); !p.tokens[name].configured {
				p.tokens[name] = t
			}
		case nonceKey:
			var lapses time.Time
			err = json.Unmarshal(value, &lapses)
			a.nonces[key] = lapses
		case realmKey:
			var o override
			field, realm, _ := strings.Cut(name, "/")
			if err = json.Unmarshal(value, &o); err == nil && !a.override(p, realm, field, o) {
				a.log.Warn("the configuration replaces a setting made by command", zap.String("realm", realm), zap.String("setting", field))
				lapsed[key] = nil
			}
		}
		if err != nil {
			return nil, fmt.Errorf("the stored setting %q is damaged: %w", key, err)
		}
	}
	p.hasPublicRealm = slices.ContainsFunc(slices.Collect(maps.Values(p.realms)), func(r Realm) bool {
		return isFalse(r.Required) || isFalse(r.RequireKey) || r.Key == "" && isFalse(r.RequireAcceptance)
	})
	return lapsed, nil
}

// override reports false if o has lapsed.
func (a *authority) override(p *policy, name, field string, o override) bool {
	if o.Replaces != a.configuredHash(name, field) {
		return false
	}
	if realm, ok := p.realms[name]; ok || field == addedField {
		p.realms[name] = withField(realm, field, o.Value)
	}
	return true
}

func (a *authority) configuredHash(realm, field string) string {
	return hashOf(string(fieldsOf(a.configured.Realms[realm])[field]))
}

func fieldsOf(r Realm) (fields map[string]json.RawMessage) {
	_ = json.Unmarshal(encode(r), &fields)
	return fields
}

// withField returns a deep copy of r with one field, named as in JSON, changed.
func withField(r Realm, field string, value json.RawMessage) (changed Realm) {
	fields := fieldsOf(r)
	fields[field] = value
	_ = json.Unmarshal(encode(fields), &changed)
	return changed
}

// realmChanges are the settings that give a realm's fields new values.
func (a *authority) realmChanges(realm string, fields map[string]any) changes {
	settings := make(changes)
	for field, value := range fields {
		settings[realmKey+field+"/"+realm] = encode(override{encode(value), a.configuredHash(realm, field)})
	}
	return settings
}

// change stores the settings that plan makes from the present policy, and then
// puts them into force.
func (a *authority) change(plan func(*policy) (changes, error)) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	next := *a.policy.Load()
	settings, err := plan(&next)
	if err != nil {
		return err
	}
	next.realms, next.tokens, next.revoked = maps.Clone(next.realms), maps.Clone(next.tokens), maps.Clone(next.revoked)
	if _, err := a.apply(&next, settings); err != nil {
		return err
	}
	if err := a.save(settings); err != nil {
		return fmt.Errorf("nothing was changed, as it could not be stored: %w", err)
	}
	a.policy.Store(&next)
	return nil
}

// admitsStrangers reports whether some realm admits a client that has no secret.
func (a *authority) admitsStrangers() bool {
	p := a.policy.Load()
	return !p.enabled || p.hasPublicRealm
}

// A signer is whoever signed a command: an admin, or some realms' manager.
type signer struct {
	admin  bool
	realms []string
}

func (s signer) manages(realm string) bool { return s.admin || slices.Contains(s.realms, realm) }

var errBadProof = refuse(http.StatusUnauthorized, "Invalid manager proof")

// verify checks a command's proof and uses up its nonce.
func (a *authority) verify(event string, command sio.Signed) (signer, error) {
	p, text := a.policy.Load(), command.SignedText(event)
	signedWith := func(secret string) bool {
		return secret != "" && hmac.Equal([]byte(sio.Signature(secret, text)), []byte(command.Proof.Signature))
	}
	s := signer{admin: slices.ContainsFunc(p.adminTokens, func(token string) bool { return signedWith(token) && !p.revoked[hashOf(token)] })}
	for name, realm := range p.realms {
		if signedWith(realm.ManagerKey) {
			s.realms = append(s.realms, name)
		}
	}
	made := time.UnixMilli(command.Proof.Timestamp)
	switch {
	case !s.admin && s.realms == nil || command.Proof.Nonce == "":
		return signer{}, errBadProof
	case time.Since(made).Abs() > proofWindow:
		return signer{}, fmt.Errorf("%w: its timestamp is over %v from the server's clock", errBadProof, proofWindow)
	case !a.useNonce(command.Proof.Nonce, made.Add(proofWindow)):
		return signer{}, fmt.Errorf("%w: its nonce has been used", errBadProof)
	}
	return s, nil
}

// useNonce reports whether nonce is new. It is stored so that a restart does
// not revive a captured command, but a full disk must not stop the commands
// that free it.
func (a *authority) useNonce(nonce string, lapses time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	key, now := nonceKey+hashOf(nonce), time.Now()
	if _, used := a.nonces[key]; used {
		return false
	}
	settings := changes{key: encode(lapses)}
	for old, at := range a.nonces {
		if now.Sub(at) > time.Minute {
			delete(a.nonces, old)
			settings[old] = nil
		}
	}
	a.nonces[key] = lapses
	if err := a.save(settings); err != nil {
		a.log.Warn("a command's nonce could not be stored", zap.Error(err))
	}
	return true
}
